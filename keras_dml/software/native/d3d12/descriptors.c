/* Descriptor heaps. A descriptor's CPU and GPU handles are both its address. */
#include "adapter.h"

static STRUCT_METHOD(D3D12_DESCRIPTOR_HEAP_DESC, descriptors_desc, struct descriptors *self)
{
    return STRUCT(self->desc);
}

static STRUCT_METHOD(struct descriptor *, first_view, struct descriptors *self) { return STRUCT(self->items); }

static void destroy_descriptors(struct descriptors *self)
{
    for (UINT i = 0; i < self->desc.NumDescriptors; i++) drop(self->items[i].resource);
}

static struct class descriptors_class = {"ID3D12DescriptorHeap", {&IID_ID3D12DescriptorHeap}, {
    [ID3D12DescriptorHeap_GetDesc] = descriptors_desc,
    [ID3D12DescriptorHeap_GetCPUDescriptorHandleForHeapStart] = first_view,
    [ID3D12DescriptorHeap_GetGPUDescriptorHandleForHeapStart] = first_view,
}, destroy_descriptors};

HRESULT create_descriptors(void *device, const D3D12_DESCRIPTOR_HEAP_DESC *desc, const GUID *iid, void **out)
{
    size_t size = sizeof(struct descriptors) + desc->NumDescriptors * sizeof(struct descriptor);
    struct descriptors *self = *out = create_object(&descriptors_class, size, device);
    self->desc = *desc;
    return S_OK;
}

UINT view_size(void) { return sizeof(struct descriptor); }

#define FORMAT(name, components, size, kind) \
    case DXGI_FORMAT_##name: return (struct view){NULL, 0, components * size, size, kind};
#define INTEGERS(name, components, size) \
    FORMAT(name##_UINT, components, size, UNSIGNED) FORMAT(name##_SINT, components, size, SIGNED)
#define NUMBERS(name, components, size) \
    INTEGERS(name, components, size) FORMAT(name##_FLOAT, components, size, FLOATING)

/* A view of nothing, with the elements that `desc` describes. */
static struct view empty_view(const D3D12_UNORDERED_ACCESS_VIEW_DESC *desc)
{
    switch (desc->Format) {
    NUMBERS(R32, 1, 4) NUMBERS(R32G32, 2, 4) NUMBERS(R32G32B32A32, 4, 4)
    NUMBERS(R16, 1, 2) NUMBERS(R16G16, 2, 2) NUMBERS(R16G16B16A16, 4, 2)
    INTEGERS(R8, 1, 1) INTEGERS(R8G8, 2, 1) INTEGERS(R8G8B8A8, 4, 1)
    FORMAT(R32_TYPELESS, 1, 4, UNSIGNED)
    case DXGI_FORMAT_UNKNOWN: return (struct view){NULL, 0, desc->Buffer.StructureByteStride, 4, UNSIGNED};
    default: fail("buffer format %u is not implemented", desc->Format);
    }
}

static void check_view(const struct resource *resource, const D3D12_UNORDERED_ACCESS_VIEW_DESC *desc, uint64_t offset)
{
    bool raw = desc->Buffer.Flags & D3D12_BUFFER_UAV_FLAG_RAW, typed = !raw && desc->Format != DXGI_FORMAT_UNKNOWN;
    if (typed && desc->Buffer.NumElements > 1u << D3D12_REQ_BUFFER_RESOURCE_TEXEL_COUNT_2_TO_EXP)
        invalid("a typed view has %u elements, and the limit is 2^27", desc->Buffer.NumElements);
    if (raw && offset % D3D12_RAW_UAV_SRV_BYTE_ALIGNMENT)
        invalid("a raw view starts at byte %zu, which is not a multiple of 16", offset);
    if (!(resource->desc.Flags & D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS))
        invalid("a view was made of a buffer that lacks ALLOW_UNORDERED_ACCESS");
}

/* The bytes that a view reaches. A driver may hold typed and structured ones to a number of elements. */
static uint64_t reach(const D3D12_UNORDERED_ACCESS_VIEW_DESC *desc, uint64_t element_size)
{
    enum { CLAMPED, EMPTY, REMOVES_DEVICE };
    uint64_t count = desc->Buffer.NumElements;
    if (count <= 1u << D3D12_REQ_BUFFER_RESOURCE_TEXEL_COUNT_2_TO_EXP) return count * element_size;
    uint64_t limit = 1ull << setting("SOFTDML_VIEW_BITS", 32), fault = setting("SOFTDML_LONG_VIEWS", CLAMPED);
    if (count <= limit || desc->Buffer.Flags & D3D12_BUFFER_UAV_FLAG_RAW) return count * element_size;
    if (fault == REMOVES_DEVICE) softdml_device_removed = 1;
    return fault == CLAMPED ? limit * element_size : 0;
}

static void write_descriptor(struct descriptor *self, struct view view, struct resource *resource)
{
    if (self->users) invalid("a descriptor was overwritten while submitted work uses it");
    hold(resource);
    drop(self->resource);
    self->view = view;
    self->resource = resource;
}

void create_view(void *device, struct resource *resource, void *counter, const D3D12_UNORDERED_ACCESS_VIEW_DESC *desc,
                 struct descriptor *to)
{
    struct view view = empty_view(desc);
    uint64_t offset = desc->Buffer.FirstElement * view.element_size;
    uint64_t size = (uint64_t)desc->Buffer.NumElements * view.element_size;
    if (resource && offset + size > resource->desc.Width) {
        out_of_bounds("a view", offset, size, resource->desc.Width);
        resource = NULL;
    }
    if (resource) {
        check_view(resource, desc, offset);
        view.data = resource->data + offset;
        view.size = reach(desc, view.element_size);
    }
    write_descriptor(to, view, resource);
}

void copy_views(void *device, UINT count, struct descriptor *to, const struct descriptor *from)
{
    for (UINT i = 0; i < count; i++) write_descriptor(&to[i], from[i].view, from[i].resource);
}
