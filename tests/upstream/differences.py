"""Where OpInfo's samples may leave the adapter, or differ from the CPU.

An entry is `operator:dtype:mode:sample`, as a failure prints it. Each part is a glob, or several with commas between,
and the parts that are left off match anything.
"""

from fnmatch import fnmatchcase

import torch

from tests.ops.comparing import ANGLES, HALF_STEP
from tests.ops.fallbacks import NO_KERNEL

# The cases that use the CPU fallback, by a regex for the reason that is reported. Each must go on doing so.
ON_CPU = {
    NO_KERNEL: """
        _batch_norm_with_update _native_batch_norm_legit _segment_* addbmm angle argwhere bincount cdist cholesky*
        combinations conj_physical:float32 cummax cummin digamma erfc erfinv exp2 frexp gcd geqrf grid_sampler_2d
        histc histogram* hypot i0 igamma* index_fill:float* index_reduce.* kthvalue lcm lgamma linalg.cholesky*
        linalg.cond linalg.det* linalg.eig* linalg.householder_product linalg.inv* linalg.ldl_* linalg.lstsq*
        linalg.lu* linalg.matrix_*:float32 linalg.norm*:float32 linalg.pinv* linalg.slogdet linalg.solve*
        linalg.svd* linalg.tensorinv linalg.tensorsolve logaddexp2 logcumsumexp logdet lu lu_* masked.median
        masked_fill:float* masked_scatter masked_select matrix_exp median mode mvlgamma.* nanmedian nextafter
        nn.functional.channel_shuffle nn.functional.embedding:float32 nn.functional.embedding_bag:float32
        nn.functional.fractional_* nn.functional.max_unpool*
        nn.functional.pdist nn.functional.rrelu nonzero* norm.nuc ormqr
        pca_lowrank pinverse polygamma.* prod:float* put *qr repeat_interleave signal.windows.kaiser special.airy_ai
        special.bessel_* special.chebyshev_* special.erfcx special.hermite_* special.i*
        special.laguerre_polynomial_l special.legendre_polynomial_p special.log_ndtr special.modified_*
        special.ndtri special.polygamma.special_polygamma_n_0 special.scaled_* special.shifted_*
        special.spherical_bessel_j0 special.zeta svd* take:float* triangular_solve unique*
        nn.functional.ctc_loss:float64 nn.functional.grid_sample:float64""",
    "complex|another dtype": """
        cdouble cfloat chalf complex fft.fft2 fft.fft:float* fft.fftn fft.h* fft.ifft fft.ifft2 fft.ifftn fft.ihfft*
        fft.irfft* fft.rfft*:float* linalg.eig linalg.eigvals polar stft""",
    "float64": """
        double:int* float_power linalg.lstsq* linalg.matrix_rank* linalg.pinv* log_softmax.with_dtype
        nn.functional.softmin.with_dtype pinverse renorm:float32 softmax.with_dtype to:int*""",
    "it has no kernel for torch": "bernoulli:float16 *cumprod:uint8 normal:float16 normal.number_mean:float16",
    "only one axis is transformed": "fft.irfft[2n]:float* fft.rfft[2n]",
    "is a scalar": """
        argsort cummax:float* cummin:float* gather index_add index_copy index_fill index_reduce.*:float* index_select
        kthvalue:float* masked.median max.reduction_with_dim median:float* min.reduction_with_dim mode:float*
        nanmedian:float* scatter scatter_add scatter_reduce.amax:float* scatter_reduce.amin:float*
        scatter_reduce.mean:float* scatter_reduce.prod:float* scatter_reduce.sum sort topk unfold*:float*""",
    "no elements|is empty": """
        addmm*:float* gather:float* linalg.multi_dot:float32 linalg.vecdot:float32 native_layer_norm
        nn.functional.group_norm nn.functional.layer_norm repeat tile""",
    "rounded division|round to decimals": """
        __rmod__:float* div.floor_rounding:float* div.trunc_rounding:float* floor_divide:float* fmod:float*
        remainder:float* round.decimals_3 round.decimals_neg_3""",
    "decomposition does not suit": "addr:uint8,bool logit:float16 renorm:float16",
    "a mask selects": "__getitem__:float32 index_put",
    "cannot scatter": """
        scatter:float* scatter_reduce.amax scatter_reduce.amin scatter_reduce.mean:*int* scatter_reduce.prod""",
    "not one sorted vector": "searchsorted",
    "the dtype changes": "renorm",
    "cannot shift": "bitwise_left_shift:int64 bitwise_right_shift:int64",
    "is for floats|only floats|integer (bounds|power|images)": """
        __rpow__:*int* _upsample_bilinear2d_aa:*int* nn.functional.avg_*:*int* nn.functional.conv*:*int*
        nn.functional.hardtanh:*int* nn.functional.interpolate.[!i]*:*int* nn.functional.local_response_norm:*int*
        nn.functional.max_*:*int* nn.functional.relu6:*int* nn.functional.upsample_*:*int* pow:*int*""",
}
# The samples that need more than their dtype's tolerance.
TOLERANCES = {
    # These take a sine or a cosine.
    "sin,sinc,cos,tan,*.hann,*hamming,*.blackman,*cosine,*.nuttall:float32": ANGLES,
    # The result is float16.
    "half": HALF_STEP,
    # bfloat16 is held as float32, unrounded.
    "bfloat16": 2**-8,
    # A variance near zero, or weights that nearly cancel, magnify rounding.
    "native_layer_norm:float32:*:8,9,10,11,12 nn.functional.layer_norm:float32:*:2": 1e-3,
    "nn.functional.group_norm:float32:*:20 nn.functional.normalize:float32:*:2": 4e-5,
    "cov:float32:offset:24": 4e-4,
    # The scores are in the hundreds, and softmax magnifies their rounding.
    "*.scaled_dot_product_attention:float32": 5e-5,
    # Logarithms near 150 are subtracted. The CPU's own gradient is off by 2.4e-5 from float64's.
    "nn.functional.ctc_loss:float32": 5e-5,
    # Integer weights are divided in float32.
    "cov:float64": 3e-7,
    # The gradient inverts matrices that are nearly singular.
    "linalg.householder_product:float32:contiguous,permuted,gapped,offset": 5e-5,
    "linalg.householder_product:float32:offset:3": 2e-3,
    # Several steps, each truncated to float16, whose terms cancel.
    "sinc,tan,erfinv,pow,corrcoef,masked.prod,linalg.multi_dot,*.rms_norm,*.group_norm:float16": 1e-2,
    "*batch_norm*,*.instance_norm,*.normalize,*.triplet_*,*_with_logits,*.conv_transpose[23]d:float16": 2e-2,
    "atanh:float16 native_layer_norm:float16:contiguous:12": 3e-2,
    "addcmul:float16:offset:5 *.normalize:float16:contiguous:2": 6e-2,
}
TIES = "the CPU puts ties in no fixed order"
STRIDED = "the CPU's kernel takes a strided operand for a contiguous one"
DROPOUT = "dropout's masks are the device's own"
CANCELLING = "terms nearly cancel, so the CPU's own result is about as far from float64's"
# The samples that differ, by reason. Each must go on differing.
EXPECTED = {
    TIES: "topk:*int*:contiguous:0,3,6 topk:*int*:offset:1,4 sort,argsort:float16,uint8,bool:contiguous:0",
    STRIDED: "native_batch_norm,_native_batch_norm_legit:float32:out-offset:0,2,6",
    DROPOUT: "nn.functional.dropout:float16,float32:*:2,8",
}
# The samples whose values may differ from one adapter to the next, by reason. Their shapes and dtypes are compared.
UNDETERMINED = {
    "the memory is uninitialized": "*empty* resize_*",
    "one element's mask is the CPU's by chance, half the time": "nn.functional.dropout:float16,float32:*:14,18",
    "each side rounds scores in the hundreds to float16": "nn.functional.scaled_dot_product_attention:float16",
}

# Releases of torch have other samples, and other kernels on the CPU. These are added to the tables above.
ON_CPU_BY_RELEASE = {
    "2.4": {"rounded division|round to decimals": "__rmod__"},
    "2.16": {
        NO_KERNEL: """
            grid_sampler_3d hash_tensor linalg.polar nn.functional.grid_sample nn.functional.interpolate.inter-area
            nn.functional.one_hot torch.ops.aten._scaled_dot_product_flash_attention_for_cpu""",
        "no elements|is empty": "baddbmm native_group_norm",
        "float64": "quantile nanquantile",
        "has no uint64": "hash_tensor:float32",
        "the values do not match": "combinations:float*",
        "nothing of the input is left": "constant_pad_nd:float32 nn.functional.pad.constant:float32",
        "`out` has another dtype": "nn.functional.linear_cross_entropy.chunked*:float16",
        "is for floats|only floats|integer (bounds|power|images)": "nn.functional.unfold:bool",
    },
}
EXPECTED_BY_RELEASE = {
    "2.4": {
        TIES: "topk:float16:offset:1",
        STRIDED: "_softmax_backward_data:*:gapped,offset,inference-offset:0,1,2 _softmax_backward_data:*:permuted:1,2",
        DROPOUT: "*.scaled_dot_product_attention:float32:*:1,3,5,7,9,11",
        "as_strided_ cannot move a tensor's start, and raises": "as_strided:*:inplace:2",
        "an offset view cannot grow past its buffer, and raises": "addbmm:float32:inplace-offset:1,3,4,5",
        CANCELLING: "linalg.householder_product:float32:permuted:7",
        "two close values are rounded at their mean's size: 5e-5 from float64's gradient, and the CPU 1e-5": """
            nn.functional.group_norm:float32:contiguous:20""",
    },
    "2.16": {
        DROPOUT: "*.scaled_dot_product_attention:float32:*:2,3,6,7,10,11,14,15,18,19,22,23",
        STRIDED: "*flash_attention_for_cpu:float32:permuted:0,1,2",
        CANCELLING: """
            cov:float32:gapped,inference-offset:37 linalg.householder_product:float32:permuted,offset:7
            linalg.householder_product:float64:contiguous:8
            nn.functional.grid_sample:float32:gapped:14 nn.functional.grid_sample:float32:offset:15""",
        "the CPU rounds each step to float16, and is further from float64's result": """
            nn.functional.conv3d:float16:contiguous:8,12 nn.functional.conv3d:float16:offset:9,13
            nn.functional.grid_sample:float16:contiguous:0,12,18 nn.functional.grid_sample:float16:offset:1,13,19""",
        "torch keeps the logits in float32 only on the CPU": "*linear_cross_entropy.chunked_none:float16:offset:26",
    },
}
RELEASE = ".".join(torch.__version__.split(".")[:2])
# A release between those has only its numbers compared, and for an operator that differs on either, only its shapes.
IS_TABULATED = RELEASE in EXPECTED_BY_RELEASE
for table, additions in ((ON_CPU, ON_CPU_BY_RELEASE), (EXPECTED, EXPECTED_BY_RELEASE)):
    for reason, entries in additions.get(RELEASE, {}).items():
        table[reason] = f"{table.get(reason, '')} {entries}"
if not IS_TABULATED:
    known = " ".join(entries for table in (EXPECTED, *EXPECTED_BY_RELEASE.values()) for entries in table.values())
    UNDETERMINED["its samples are numbered otherwise"] = " ".join(":".join(x.split(":")[:2]) for x in known.split())
    EXPECTED.clear()


def matching(entries, label):
    """Those of the entries that cover a sample's label, or some of a case's samples."""

    def covers(globs, part):
        return any(fnmatchcase(part, glob) for glob in globs.split(","))

    return [entry for entry in entries.split() if all(map(covers, entry.split(":"), label.split(":")))]


def is_undetermined(label):
    return any(matching(entries, label) for entries in UNDETERMINED.values())
