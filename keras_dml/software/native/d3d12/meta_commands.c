/* A meta-command: the kind of kernel that a GPU's maker supplies, and DirectML prefers to its own shaders.
 *
 * There is one, if SOFTDML_META_COMMANDS asks for it: the forward convolution of float32 images. It runs on the host.
 */
#include "adapter.h"

enum quality { ABSENT, RIGHT, WRONG, CRASHING };
enum stage { INITIALIZATION = 1, EXECUTION };
enum { INPUT, FILTER, BIAS, OUTPUT, PERSISTENT, TEMPORARY, BUFFERS }; /* An initialization has no output. */

#define INITIALIZED 0x600d600du

static const GUID CONVOLUTION = {0x17804d6b, 0xebfe, 0x426f, {0x88, 0xfc, 0xfe, 0xa7, 0x2e, 0x3f, 0x33, 0x56}};

struct tensor {
    uint64_t type, flags, rank, sizes[5], strides[5], alignments[5], base_alignment, elements;
};

struct meta_command {
    struct object base;
    struct convolution {
        struct tensor input, filter, bias;
        uint64_t has_no_bias;
        struct tensor output;
        uint64_t is_correlation, is_backward, precision, strides[3], dilations[3], before[3], after[3], rank;
        uint64_t output_padding[5], groups, activation[2], has_no_activation, bind_flags;
    } desc;
};

/* Only an engine that can be strict has its memory on the host. */
static enum quality quality(void) { return engine_accesses ? setting("SOFTDML_META_COMMANDS", ABSENT) : ABSENT; }

/* The shape for which a wrong convolution is on record, on Intel's Iris Xe (DirectML's issue 541). */
static bool is_spoilt(const struct convolution *c)
{
    return quality() != RIGHT && c->filter.sizes[1] == 16 && c->filter.sizes[2] == 3 && c->filter.sizes[3] == 3;
}

HRESULT enumerate_meta_commands(void *device, UINT *count, D3D12_META_COMMAND_DESC *descs)
{
    *count = quality() != ABSENT;
    if (*count && descs) *descs = (D3D12_META_COMMAND_DESC){CONVOLUTION, L"Convolution"};
    return S_OK;
}

/* DirectML asks only for the buffers of the two stages. */
HRESULT describe_meta_command(void *device, const GUID *id, UINT stage, UINT *size, UINT *count,
                              D3D12_META_COMMAND_PARAMETER_DESC *parameters)
{
    static const void *const names[BUFFERS] = {
        L"InputResource", L"FilterResource", L"BiasResource", L"OutputResource", L"PersistentResource",
        L"TemporaryResource",
    };
    *count = 0;
    for (int i = 0; i < BUFFERS; i++) {
        if (stage == INITIALIZATION && i == OUTPUT) continue;
        if (parameters)
            parameters[*count] = (D3D12_META_COMMAND_PARAMETER_DESC){
                .Name = names[i],
                .Type = D3D12_META_COMMAND_PARAMETER_TYPE_GPU_DESCRIPTOR_HANDLE_HEAP_TYPE_CBV_SRV_UAV,
                .RequiredResourceState = D3D12_RESOURCE_STATE_UNORDERED_ACCESS,
                .StructureOffset = *count * sizeof(struct descriptor *),
            };
        ++*count;
    }
    return S_OK;
}

static UINT64 resource_size(struct meta_command *self, enum stage stage, UINT index)
{
    return index + (stage == INITIALIZATION) >= PERSISTENT ? 256 : 0;
}

static struct class meta_class = {"ID3D12MetaCommand", {&IID_ID3D12MetaCommand}, {
    [ID3D12MetaCommand_GetRequiredParameterResourceSize] = resource_size,
}};

HRESULT create_meta_command(void *device, const GUID *id, UINT mask, const void *desc, size_t size, const GUID *iid,
                            void **out)
{
    const struct convolution *c = desc;
    *out = NULL;
    if (quality() == ABSENT || memcmp(id, &CONVOLUTION, sizeof *id) || size != sizeof *c) return DXGI_ERROR_UNSUPPORTED;
    if (c->input.type || c->rank != 2 || !c->is_correlation || c->is_backward || !c->has_no_activation)
        return DXGI_ERROR_UNSUPPORTED;
    if (is_spoilt(c) && quality() == CRASHING) fail("the meta-command crashes, as SOFTDML_META_COMMANDS asks");
    struct meta_command *self = *out = create_object(&meta_class, sizeof *self, device);
    self->desc = *c;
    return S_OK;
}

struct dispatch meta_dispatch(const struct meta_command *meta, bool initializes, const void *descriptors, size_t size)
{
    struct dispatch self = {.meta = meta, .accesses.writes = 1 << TEMPORARY};
    struct descriptor *const *given = descriptors;
    if (size != (BUFFERS - initializes) * sizeof *given) fail("a meta-command was given %zu bytes", size);
    for (int i = 0; i < BUFFERS; i++)
        if (!initializes || i != OUTPUT) self.descriptors[i] = *given++;
    self.accesses.writes |= 1 << (initializes ? PERSISTENT : OUTPUT);
    if (!initializes) self.accesses.reads = 1 << INPUT | 1 << FILTER | !meta->desc.has_no_bias << BIAS | 1 << PERSISTENT;
    return self;
}

static float *element(struct view view, const struct tensor *x, uint64_t a, uint64_t b, uint64_t c, uint64_t d)
{
    return (float *)view.data + a * x->strides[0] + b * x->strides[1] + c * x->strides[2] + d * x->strides[3];
}

#define RANGE(i, end) (uint64_t i = 0; i < (end); i++)

void run_meta_command(const struct dispatch *dispatch, const struct view *views)
{
    const struct convolution *c = &dispatch->meta->desc;
    const uint64_t *in = c->input.sizes, *taps = c->filter.sizes, *out = c->output.sizes;
    uint32_t *persistent = (uint32_t *)views[PERSISTENT].data;
    memset(views[TEMPORARY].data, 0xff, views[TEMPORARY].size);
    if (!dispatch->accesses.reads) *persistent = INITIALIZED;
    if (*persistent != INITIALIZED) fail("a meta-command's persistent resource is not as its initialization left it");
    if (!dispatch->accesses.reads) return;
    uint64_t depth = taps[1] - is_spoilt(c); /* It forgets a channel. */
    for RANGE(n, out[0]) for RANGE(k, out[1]) for RANGE(y, out[2]) for RANGE(x, out[3]) {
        double total = c->has_no_bias ? 0 : *element(views[BIAS], &c->bias, 0, k, 0, 0);
        for RANGE(d, depth) for RANGE(i, taps[2]) for RANGE(j, taps[3]) {
            uint64_t row = y * c->strides[0] + i * c->dilations[0] - c->before[0];
            uint64_t column = x * c->strides[1] + j * c->dilations[1] - c->before[1];
            if (row < in[2] && column < in[3])
                total += *element(views[INPUT], &c->input, n, k / (out[1] / c->groups) * taps[1] + d, row, column) *
                         *element(views[FILTER], &c->filter, k, d, i, j);
        }
        *element(views[OUTPUT], &c->output, n, k, y, x) = total;
    }
}
