/* libd3d12.so: gives vkd3d the binary interface of WSL's library, by wrapping each of its objects.
 *
 * Two things differ: the calling convention, and how a method returns a structure. No method that compute needs takes
 * a float, so one function can forward nearly all of them, as a row of integers.
 */
#define INITGUID
#include "shim.h"

#define SLOTS 90
#define SLOT(kind, name) (offsetof(struct ID3D12##kind##Vtbl, name) / sizeof(void *))
#define LIST(name) SLOT(GraphicsCommandList, name)
#define QUEUE(name) SLOT(CommandQueue, name)
#define DEVICE(name) SLOT(Device5, name)

typedef uint64_t word;
typedef word WINAPI (*method)(void *self, word, word, word, word, word, word, word, word, word, word);

struct object {
    void *const *vtable;
    struct class *class;
    void *inner;
    struct object *device;
    _Atomic uint32_t references;
    uint32_t luid;            /* A device's. */
    uint32_t spilled;         /* A root signature's, and a list's: the parameter that goes through memory, plus one. */
    uint32_t *constants;      /* A list's: the values of that parameter. */
    struct object *allocator; /* A list's. */
    struct page *pages;       /* An allocator's. */
};

/* Memory for spilled constants. */
struct page {
    ID3D12Resource *buffer;
    char *data;
    size_t used;
    struct page *next;
};

/* A method: our own function, or else which arguments are objects, and which one receives a new object. */
struct rule {
    void *own;
    bool known;
    uint16_t objects;
    uint8_t out;
    struct class *makes;
};

struct class {
    const char *name;
    struct rule rules[SLOTS];
    void *vtable[SLOTS];
};

#define ARG(n) (1 << (n)) /* Arguments count from 1. */
#define PLAIN {.known = true}
#define TAKES(mask) {.known = true, .objects = mask}
#define MAKES(kind, at, mask) {.known = true, .objects = mask, .out = at, .makes = &kind}
#define OWN(function) {.own = function}

/* ---- forwarding ---- */

static void *inner(const void *object) { return object ? ((const struct object *)object)->inner : NULL; }

static word invoke(struct object *self, int slot, const word a[11])
{
    return (*(method **)self->inner)[slot](self->inner, a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}

static void *wrap(HRESULT result, struct class *class, void *made, struct object *device);

static word forward(struct object *self, int slot, word a[11])
{
    const struct rule *rule = &self->class->rules[slot];
    if (!rule->known) {
        fprintf(stderr, "libd3d12: method %d of %s is not forwarded. Add it to d3d12.c.\n", slot, self->class->name);
        abort();
    }
    for (int at = 1; rule->objects >> at; at++)
        if (rule->objects & ARG(at)) a[at] = (word)inner((void *)a[at]);
    word result = invoke(self, slot, a);
    void **out = rule->makes ? (void **)a[rule->out] : NULL;
    if (out) *out = wrap(result, rule->makes, *out, self);
    return result;
}

#define TENS(X, t) X(t##0) X(t##1) X(t##2) X(t##3) X(t##4) X(t##5) X(t##6) X(t##7) X(t##8) X(t##9)
#define EACH_SLOT(X) TENS(X, ) TENS(X, 1) TENS(X, 2) TENS(X, 3) TENS(X, 4) TENS(X, 5) TENS(X, 6) TENS(X, 7) TENS(X, 8)
#define DEFINE(n) \
    static word slot_##n(void *self, word a, word b, word c, word d, word e, word f, word g, word h, word i, word j) \
    { return forward(self, n, (word[11]){0, a, b, c, d, e, f, g, h, i, j}); }
#define NAME(n) slot_##n,
EACH_SLOT(DEFINE)
static void *const forwarders[SLOTS] = {EACH_SLOT(NAME)};

/* The wrapper of what a call has made, which takes over its reference; or NULL, if the call failed. */
static void *wrap(HRESULT result, struct class *class, void *made, struct object *device)
{
    if (FAILED(result) || !made) return NULL;
    if (!__atomic_load_n(&class->vtable[0], __ATOMIC_ACQUIRE))
        for (int slot = SLOTS; slot--;)
            __atomic_store_n(&class->vtable[slot], class->rules[slot].own ?: forwarders[slot], __ATOMIC_RELEASE);
    struct object *self = malloc(sizeof *self);
    if (!self) abort();
    *self = (struct object){class->vtable, class, made, device, 1};
    return self;
}

/* vkd3d takes a pointer for a structure after `self`. System V returns it by value. */
#define RETURNS(type, name, slot) \
    static type name(struct object *self, word a, word b, word c) \
    { type result; invoke(self, slot, (word[11]){0, (word)&result, a, b, c}); return result; }
RETURNS(D3D12_HEAP_DESC, heap_desc, SLOT(Heap, GetDesc))
RETURNS(D3D12_RESOURCE_DESC, resource_desc, SLOT(Resource, GetDesc))
RETURNS(D3D12_DESCRIPTOR_HEAP_DESC, views_desc, SLOT(DescriptorHeap, GetDesc))
RETURNS(D3D12_CPU_DESCRIPTOR_HANDLE, cpu_start, SLOT(DescriptorHeap, GetCPUDescriptorHandleForHeapStart))
RETURNS(D3D12_GPU_DESCRIPTOR_HANDLE, gpu_start, SLOT(DescriptorHeap, GetGPUDescriptorHandleForHeapStart))
RETURNS(D3D12_COMMAND_QUEUE_DESC, queue_desc, QUEUE(GetDesc))
RETURNS(D3D12_RESOURCE_ALLOCATION_INFO, allocation_info, DEVICE(GetResourceAllocationInfo))

#define WITH_ARRAY(name, slot) \
    static void name(struct object *self, uint32_t count, void *const *objects) \
    { \
        void *inners[count + 1]; \
        for (uint32_t i = 0; i < count; i++) inners[i] = inner(objects[i]); \
        invoke(self, slot, (word[11]){0, count, (word)inners}); \
    }
WITH_ARRAY(execute, QUEUE(ExecuteCommandLists))
WITH_ARRAY(set_heaps, LIST(SetDescriptorHeaps))

static ID3D12GraphicsCommandList *list_of(struct object *self) { return self->inner; }
static ID3D12Device *device_of(struct object *self) { return self->inner; }

/* Each kind of barrier starts with a resource. */
static void barriers(struct object *self, uint32_t count, const D3D12_RESOURCE_BARRIER *given)
{
    D3D12_RESOURCE_BARRIER changed[count + 1];
    for (uint32_t i = 0; i < count; i++) {
        changed[i] = given[i];
        changed[i].UAV.pResource = inner(given[i].UAV.pResource);
        if (given[i].Type == D3D12_RESOURCE_BARRIER_TYPE_ALIASING)
            changed[i].Aliasing.pResourceAfter = inner(given[i].Aliasing.pResourceAfter);
    }
    ID3D12GraphicsCommandList_ResourceBarrier(list_of(self), count, changed);
}

/* ---- what every object has ---- */

static void free_pages(struct object *self)
{
    for (struct page *page; (page = self->pages); free(page)) {
        self->pages = page->next;
        ID3D12Resource_Release(page->buffer);
    }
}

static uint32_t retain(struct object *self) { return ++self->references; }

static uint32_t release(struct object *self)
{
    uint32_t left = --self->references;
    if (left) return left;
    IUnknown_Release((IUnknown *)self->inner);
    free_pages(self);
    free(self->constants);
    free(self);
    return 0;
}

static HRESULT query(struct object *self, const IID *iid, void **out)
{
    void *found;
    *out = NULL;
    if (FAILED(IUnknown_QueryInterface((IUnknown *)self->inner, iid, &found))) return E_NOINTERFACE;
    IUnknown_Release((IUnknown *)found);
    if (found != self->inner) return E_NOINTERFACE;
    retain(*out = self);
    return S_OK;
}

static HRESULT ok(void) { return S_OK; }
static HRESULT no_private_data(void) { return DXGI_ERROR_NOT_FOUND; }
static HRESULT get_device(struct object *self, const IID *iid, void **out) { return query(self->device, iid, out); }

#define UNKNOWN OWN(query), OWN(retain), OWN(release)
#define OBJECT UNKNOWN, OWN(no_private_data), OWN(ok), OWN(ok), OWN(ok) /* Private data and names are dropped. */
#define CHILD OBJECT, OWN(get_device)

/* ---- spilled constants ----
 *
 * DirectML can fill all 256 bytes of root arguments. Vulkan has as many on most GPUs, but vkd3d wants some for itself.
 * So a parameter with too many constants becomes a constant buffer, which each dispatch fills anew.
 */

enum { MOST_CONSTANTS = 56, ROOT_BYTES = 256, PAGE_BYTES = 65536 };

/* Changes a serialized root signature, and gives `spilled`. The two kinds of parameter differ in one field. */
static uint32_t spill(uint32_t *container)
{
    uint32_t spilled = 0, parts = container[7], *offsets = container + 8;
    for (uint32_t *offset = offsets; offset < offsets + parts; offset++) {
        uint32_t *part = container + *offset / 4 + 2;
        for (uint32_t i = 0; !memcmp(part - 2, "RTS0", 4) && i < part[1]; i++) {
            uint32_t *header = part + part[2] / 4 + 3 * i;
            D3D12_ROOT_CONSTANTS *body = (void *)(part + header[2] / 4);
            if (*header != D3D12_ROOT_PARAMETER_TYPE_32BIT_CONSTANTS) continue;
            if (body->Num32BitValues <= MOST_CONSTANTS) continue;
            *header = D3D12_ROOT_PARAMETER_TYPE_CBV;
            body->Num32BitValues = 0;
            spilled = i + 1;
        }
    }
    return spilled;
}

static HRESULT reset_allocator(struct object *self)
{
    HRESULT result = ID3D12CommandAllocator_Reset((ID3D12CommandAllocator *)self->inner);
    if (SUCCEEDED(result)) free_pages(self);
    return result;
}

static HRESULT reset_list(struct object *self, struct object *allocator, void *pipeline)
{
    self->allocator = allocator;
    self->spilled = 0;
    return ID3D12GraphicsCommandList_Reset(list_of(self), inner(allocator), inner(pipeline));
}

static void set_signature(struct object *self, struct object *signature)
{
    self->spilled = signature ? signature->spilled : 0;
    if (self->spilled && !self->constants) self->constants = calloc(1, ROOT_BYTES);
    ID3D12GraphicsCommandList_SetComputeRootSignature(list_of(self), inner(signature));
}

static void set_constants(struct object *self, uint32_t parameter, uint32_t count, const void *data, uint32_t first)
{
    if (self->spilled == parameter + 1) memcpy(self->constants + first, data, 4 * count);
    else ID3D12GraphicsCommandList_SetComputeRoot32BitConstants(list_of(self), parameter, count, data, first);
}

static void set_constant(struct object *self, uint32_t parameter, uint32_t value, uint32_t at)
{
    set_constants(self, parameter, 1, &value, at);
}

static struct page *page_with_room(struct object *allocator)
{
    if (allocator->pages && allocator->pages->used < PAGE_BYTES) return allocator->pages;
    D3D12_HEAP_PROPERTIES heap = {D3D12_HEAP_TYPE_UPLOAD};
    D3D12_RESOURCE_DESC desc = {
        D3D12_RESOURCE_DIMENSION_BUFFER, .Width = PAGE_BYTES, .Height = 1, .DepthOrArraySize = 1, .MipLevels = 1,
        .SampleDesc.Count = 1, .Layout = D3D12_TEXTURE_LAYOUT_ROW_MAJOR,
    };
    struct page *page = calloc(1, sizeof *page);
    if (!page || FAILED(ID3D12Device_CreateCommittedResource(device_of(allocator->device), &heap, 0, &desc,
                            D3D12_RESOURCE_STATE_GENERIC_READ, NULL, &IID_ID3D12Resource, (void **)&page->buffer)))
        abort();
    ID3D12Resource_Map(page->buffer, 0, NULL, (void **)&page->data);
    page->next = allocator->pages;
    return allocator->pages = page;
}

static void dispatch(struct object *self, uint32_t x, uint32_t y, uint32_t z)
{
    if (self->spilled) {
        struct page *page = page_with_room(self->allocator);
        word address = ID3D12Resource_GetGPUVirtualAddress(page->buffer) + page->used;
        memcpy(page->data + page->used, self->constants, ROOT_BYTES);
        page->used += ROOT_BYTES;
        ID3D12GraphicsCommandList_SetComputeRootConstantBufferView(list_of(self), self->spilled - 1, address);
    }
    ID3D12GraphicsCommandList_Dispatch(list_of(self), x, y, z);
}

/* ---- the classes. The short ones have their methods in order ---- */

static struct class blob = {"ID3DBlob", {UNKNOWN, PLAIN, PLAIN}};
static struct class opaque = {"a pipeline, root signature or query heap", {CHILD}};
static struct class heap = {"ID3D12Heap", {CHILD, OWN(heap_desc)}};
static struct class descriptors = {"ID3D12DescriptorHeap", {CHILD, OWN(views_desc), OWN(cpu_start), OWN(gpu_start)}};
static struct class allocator = {"ID3D12CommandAllocator", {CHILD, OWN(reset_allocator)}};
static struct class fence = {"ID3D12Fence", {CHILD, PLAIN, PLAIN, PLAIN}};

static struct class resource = {"ID3D12Resource", {
    CHILD,
    [SLOT(Resource, Map)] = PLAIN,
    [SLOT(Resource, Unmap)] = PLAIN,
    [SLOT(Resource, GetDesc)] = OWN(resource_desc),
    [SLOT(Resource, GetGPUVirtualAddress)] = PLAIN,
    [SLOT(Resource, GetHeapProperties)] = PLAIN,
}};

static struct class queue = {"ID3D12CommandQueue", {
    CHILD,
    [QUEUE(UpdateTileMappings)] = TAKES(ARG(1) | ARG(5)),
    [QUEUE(ExecuteCommandLists)] = OWN(execute),
    [QUEUE(SetMarker) ... QUEUE(EndEvent)] = OWN(ok),
    [QUEUE(Signal)] = TAKES(ARG(1)),
    [QUEUE(Wait)] = TAKES(ARG(1)),
    [QUEUE(GetTimestampFrequency)] = PLAIN,
    [QUEUE(GetDesc)] = OWN(queue_desc),
}};

static struct class list = {"ID3D12GraphicsCommandList", {
    CHILD,
    [LIST(GetType)] = PLAIN,
    [LIST(Close)] = PLAIN,
    [LIST(Reset)] = OWN(reset_list),
    [LIST(Dispatch)] = OWN(dispatch),
    [LIST(CopyBufferRegion)] = TAKES(ARG(1) | ARG(3)),
    [LIST(CopyResource)] = TAKES(ARG(1) | ARG(2)),
    [LIST(SetPipelineState)] = TAKES(ARG(1)),
    [LIST(ResourceBarrier)] = OWN(barriers),
    [LIST(SetDescriptorHeaps)] = OWN(set_heaps),
    [LIST(SetComputeRootSignature)] = OWN(set_signature),
    [LIST(SetComputeRootDescriptorTable)] = PLAIN,
    [LIST(SetComputeRoot32BitConstant)] = OWN(set_constant),
    [LIST(SetComputeRoot32BitConstants)] = OWN(set_constants),
    [LIST(SetComputeRootConstantBufferView)] = PLAIN,
    [LIST(SetComputeRootShaderResourceView)] = PLAIN,
    [LIST(SetComputeRootUnorderedAccessView)] = PLAIN,
    [LIST(ClearUnorderedAccessViewUint)] = TAKES(ARG(3)),
    [LIST(EndQuery)] = TAKES(ARG(1)),
    [LIST(ResolveQueryData)] = TAKES(ARG(1) | ARG(5)),
    [LIST(SetMarker) ... LIST(EndEvent)] = OWN(ok),
}};

/* ---- the device ---- */

static bool is_in_directml(void *address)
{
    Dl_info library;
    return dladdr(address, &library) && strstr(basename(library.dli_fname), "directml");
}

/* Only DirectML's shaders get a second try. Ours reach vkd3d as they are, so that a refusal shows. */
static HRESULT create_pipeline(struct object *self, const D3D12_COMPUTE_PIPELINE_STATE_DESC *given, const IID *iid,
                               void **out)
{
    D3D12_COMPUTE_PIPELINE_STATE_DESC desc = *given;
    desc.pRootSignature = inner(given->pRootSignature);
    HRESULT result = ID3D12Device_CreateComputePipelineState(device_of(self), &desc, iid, out);
    if (FAILED(result) && is_in_directml(__builtin_return_address(0))) {
        bytecode shader = lowered((bytecode){given->CS.pShaderBytecode, given->CS.BytecodeLength});
        desc.CS = (D3D12_SHADER_BYTECODE){shader.code, shader.size};
        if (shader.code) result = ID3D12Device_CreateComputePipelineState(device_of(self), &desc, iid, out);
        vkd3d_shader_free_shader_code(&shader);
    }
    if (FAILED(result))
        fprintf(stderr, "libd3d12: vkd3d refused a shader with %#x. VKD3D_DEBUG=warn says why.\n", result);
    *out = wrap(result, &opaque, *out, self);
    return result;
}

static HRESULT create_list(struct object *self, uint32_t node, uint32_t type, struct object *allocator, void *pipeline,
                           const IID *iid, struct object **out)
{
    void *made = NULL;
    HRESULT result =
        ID3D12Device_CreateCommandList(device_of(self), node, type, inner(allocator), inner(pipeline), iid, &made);
    if ((*out = wrap(result, &list, made, self))) (*out)->allocator = allocator;
    return result;
}

static HRESULT create_signature(struct object *self, uint32_t node, const void *given, size_t size, const IID *iid,
                                struct object **out)
{
    uint32_t copy[size / 4 + 1], spilled = spill(memcpy(copy, given, size));
    bytecode code = spilled ? signed_copy((bytecode){copy, size}) : (bytecode){given, size};
    void *made = NULL;
    HRESULT result = ID3D12Device_CreateRootSignature(device_of(self), node, code.code, code.size, iid, &made);
    if (spilled) vkd3d_shader_free_shader_code(&code);
    if ((*out = wrap(result, &opaque, made, self))) (*out)->spilled = spilled;
    return result;
}

static LUID get_luid(struct object *self) { return (LUID){self->luid}; }
static HRESULT no_meta_commands(void *self, uint32_t *count) { return *count = 0, S_OK; }

static struct class device = {"ID3D12Device", {
    OBJECT,
    [DEVICE(GetNodeCount)] = PLAIN,
    [DEVICE(CreateCommandQueue)] = MAKES(queue, 3, 0),
    [DEVICE(CreateCommandAllocator)] = MAKES(allocator, 3, 0),
    [DEVICE(CreateComputePipelineState)] = OWN(create_pipeline),
    [DEVICE(CreateCommandList)] = OWN(create_list),
    [DEVICE(CheckFeatureSupport)] = PLAIN,
    [DEVICE(CreateDescriptorHeap)] = MAKES(descriptors, 3, 0),
    [DEVICE(GetDescriptorHandleIncrementSize)] = PLAIN,
    [DEVICE(CreateRootSignature)] = OWN(create_signature),
    [DEVICE(CreateUnorderedAccessView)] = TAKES(ARG(1) | ARG(2)),
    [DEVICE(CopyDescriptorsSimple)] = PLAIN,
    [DEVICE(GetResourceAllocationInfo)] = OWN(allocation_info),
    [DEVICE(CreateCommittedResource)] = MAKES(resource, 7, 0),
    [DEVICE(CreateHeap)] = MAKES(heap, 3, 0),
    [DEVICE(CreatePlacedResource)] = MAKES(resource, 7, ARG(1)),
    [DEVICE(CreateReservedResource)] = MAKES(resource, 5, 0),
    [DEVICE(MakeResident)] = OWN(ok),
    [DEVICE(Evict)] = OWN(ok),
    [DEVICE(CreateFence)] = MAKES(fence, 4, 0),
    [DEVICE(GetDeviceRemovedReason)] = PLAIN,
    [DEVICE(CreateQueryHeap)] = MAKES(opaque, 3, 0),
    [DEVICE(GetAdapterLuid)] = OWN(get_luid),
    [DEVICE(EnumerateMetaCommands)] = OWN(no_meta_commands),
}};

/* As in Direct3D, an adapter has one device. It lives as long as the process. */
EXPORT HRESULT D3D12CreateDevice(const struct adapter *adapter, D3D_FEATURE_LEVEL level, const IID *iid, void **out)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct object *devices[MAX_ADAPTERS];
    if (!out) return S_FALSE; /* The caller only asks whether it could. */
    uint32_t index = adapter ? adapter->index : 0;
    HRESULT result = S_OK;
    pthread_mutex_lock(&lock);
    if (!devices[index]) {
        void *made = NULL;
        result = create_device(index, iid, &made);
        if ((devices[index] = wrap(result, &device, made, NULL))) devices[index]->luid = index + 1;
    }
    pthread_mutex_unlock(&lock);
    return FAILED(result) ? result : query(devices[index], iid, out);
}

EXPORT HRESULT D3D12SerializeVersionedRootSignature(const D3D12_VERSIONED_ROOT_SIGNATURE_DESC *desc, void **out,
                                                    void **error)
{
    ID3DBlob *made = NULL;
    HRESULT result = vkd3d_serialize_versioned_root_signature(desc, &made, NULL);
    *out = wrap(result, &blob, made, NULL);
    if (error) *error = NULL;
    return result;
}
