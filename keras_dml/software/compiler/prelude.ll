; Buffer access and conversion, put before every shader. translate.py fills in the target's address space for buffers.

; The layouts of native/engine.h.
%view = type { ptr, i32, i32, i32, i32 }
%arguments = type { [64 x i32], [32 x %view], i32 }
; The arguments, the group's id, the thread's id within it, and the barrier function.
%thread = type { ptr, [3 x i32], [3 x i32], ptr }

; What a read outside a view reads, and where a write outside one goes.
@zero = hidden addrspace($space) global [4 x i32] zeroinitializer, align 16
@sink = hidden addrspace($space) global [4 x i32] zeroinitializer, align 16

; A GPU's engine is never strict, and its kernels must not pay for the choice.
define internal i32 @strictness(%thread %t) alwaysinline {
  %a = extractvalue %thread %t, 0
  %p = getelementptr %arguments, ptr %a, i32 0, i32 2
  %word = load i32, ptr %p, !invariant.load !{}
  %r = select i1 $on_gpu, i32 0, i32 %word
  ret i32 %r
}

define internal i1 @is_strict(%thread %t) alwaysinline {
  %word = call i32 @strictness(%thread %t)
  %r = icmp ne i32 %word, 0
  ret i1 %r
}

; Direct3D converts toward zero, and so never from a finite number to infinity. Unless strict, this rounds to nearest.
define internal half @to_half(%thread %t, float %f) alwaysinline {
  %nearest = fptrunc float %f to half
  %back = fpext half %nearest to float
  %before = call float @llvm.fabs.f32(float %f)
  %after = call float @llvm.fabs.f32(float %back)
  %grew = fcmp ogt float %after, %before
  %strict = call i1 @is_strict(%thread %t)
  %lowered = and i1 %grew, %strict
  %step = zext i1 %lowered to i16
  %bits = bitcast half %nearest to i16
  %less = sub i16 %bits, %step
  %r = bitcast i16 %less to half
  ret half %r
}

; Drivers differ in a cast. The second bit of the word for strictness makes it round to nearest.
define internal half @cast_to_half(%thread %t, float %f) alwaysinline {
  %word = call i32 @strictness(%thread %t)
  %rounds = icmp ugt i32 %word, 1
  %nearest = fptrunc float %f to half
  %converted = call half @to_half(%thread %t, float %f)
  %r = select i1 %rounds, half %nearest, half %converted
  ret half %r
}

; A handle is the number of its register.
define internal %view @view(%thread %t, %dx.types.Handle %h) alwaysinline {
  %a = extractvalue %thread %t, 0
  %p = extractvalue %dx.types.Handle %h, 0
  %i = ptrtoint ptr %p to i32
  %q = getelementptr %arguments, ptr %a, i32 0, i32 1, i32 %i
  %v = load %view, %view* %q, !invariant.load !{}
  ret %view %v
}

; The address of `size` bytes at `at`; outside the view, `otherwise`, as Direct3D demands.
define internal $pointer @locate(%view %v, i64 %at, i64 %size, $pointer %otherwise) alwaysinline {
  %generic = extractvalue %view %v, 0
  %data = $cast ptr %generic to $pointer
  %limit32 = extractvalue %view %v, 1
  %limit = zext i32 %limit32 to i64
  %end = add i64 %at, %size
  %inside = icmp ule i64 %end, %limit
  %p = getelementptr i8, $pointer %data, i64 %at
  %r = select i1 %inside, $pointer %p, $pointer %otherwise
  ret $pointer %r
}

; The address of an element of a structured buffer, or `otherwise`. A GPU compares only its index, as here.
define internal $pointer @element(%view %v, i32 %index, i32 %stride, $pointer %otherwise) alwaysinline {
  %generic = extractvalue %view %v, 0
  %data = $cast ptr %generic to $pointer
  %size = extractvalue %view %v, 1
  %count = udiv i32 %size, %stride
  %inside = icmp ult i32 %index, %count
  %i = zext i32 %index to i64
  %s = zext i32 %stride to i64
  %at = mul i64 %i, %s
  %p = getelementptr i8, $pointer %data, i64 %at
  %r = select i1 %inside, $pointer %p, $pointer %otherwise
  ret $pointer %r
}

; The address of component k of a typed buffer's element.
define internal $pointer @component(%view %v, i32 %index, i32 %k, $pointer %otherwise) alwaysinline {
  %element = extractvalue %view %v, 2
  %size = extractvalue %view %v, 3
  %within = mul i32 %k, %size
  %first = icmp eq i32 %k, 0
  %fits = icmp ult i32 %within, %element
  %exists = or i1 %first, %fits
  %i = zext i32 %index to i64
  %e = zext i32 %element to i64
  %w = zext i32 %within to i64
  %s = zext i32 %size to i64
  %start = mul i64 %i, %e
  %at = add i64 %start, %w
  %where = select i1 %exists, i64 %at, i64 4294967296
  %r = call $pointer @locate(%view %v, i64 %where, i64 %s, $pointer %otherwise)
  ret $pointer %r
}

; One component of a typed buffer, widened to 32 bits.
define internal i32 @load_typed(%view %v, i32 %index, i32 %k) alwaysinline readonly nounwind willreturn {
  %p = call $pointer @component(%view %v, i32 %index, i32 %k, $pointer @zero)
  %size = extractvalue %view %v, 3
  %kind = extractvalue %view %v, 4
  %signed = icmp eq i32 %kind, 1
  switch i32 %size, label %four [ i32 2, label %two i32 1, label %one ]
four:
  %v4 = load i32, $pointer %p
  ret i32 %v4
two:
  %v2 = load i16, $pointer %p
  %s2 = sext i16 %v2 to i32
  %u2 = zext i16 %v2 to i32
  %i2 = select i1 %signed, i32 %s2, i32 %u2
  %h = bitcast i16 %v2 to half
  %f = fpext half %h to float
  %bits = bitcast float %f to i32
  %floating = icmp eq i32 %kind, 2
  %r2 = select i1 %floating, i32 %bits, i32 %i2
  ret i32 %r2
one:
  %v1 = load i8, $pointer %p
  %s1 = sext i8 %v1 to i32
  %u1 = zext i8 %v1 to i32
  %r1 = select i1 %signed, i32 %s1, i32 %u1
  ret i32 %r1
}

; Narrow integer formats clamp. Most formats lack components 1 to 3, and on a GPU all threads would queue for the sink.
define internal void @store_typed(%thread %t, %view %v, i32 %index, i32 %k, i32 %value) alwaysinline {
  %p = call $pointer @component(%view %v, i32 %index, i32 %k, $pointer @sink)
  %dropped = icmp eq $pointer %p, @sink
  br i1 %dropped, label %none, label %some
none:
  ret void
some:
  %size = extractvalue %view %v, 3
  %kind = extractvalue %view %v, 4
  %wide = icmp eq i32 %size, 4
  br i1 %wide, label %four, label %narrow
four:
  store i32 %value, $pointer %p
  ret void
narrow:
  %byte = icmp eq i32 %size, 1
  %umax = select i1 %byte, i32 255, i32 65535
  %smax = lshr i32 %umax, 1
  %smin = xor i32 %smax, -1
  %u = call i32 @llvm.umin.i32(i32 %value, i32 %umax)
  %low = call i32 @llvm.smin.i32(i32 %value, i32 %smax)
  %s = call i32 @llvm.smax.i32(i32 %low, i32 %smin)
  %signed = icmp eq i32 %kind, 1
  %i = select i1 %signed, i32 %s, i32 %u
  br i1 %byte, label %one, label %two
one:
  %v1 = trunc i32 %i to i8
  store i8 %v1, $pointer %p
  ret void
two:
  %f = bitcast i32 %value to float
  %h = call half @to_half(%thread %t, float %f)
  %bits = bitcast half %h to i16
  %i2 = trunc i32 %i to i16
  %floating = icmp eq i32 %kind, 2
  %v2 = select i1 %floating, i16 %bits, i16 %i2
  store i16 %v2, $pointer %p
  ret void
}

declare float @llvm.fabs.f32(float)
declare i32 @llvm.umin.i32(i32, i32)
declare i32 @llvm.smin.i32(i32, i32)
declare i32 @llvm.smax.i32(i32, i32)
