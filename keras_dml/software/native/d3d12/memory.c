/* Heaps, and the buffers that are placed in them or tiled from them. */
#include "adapter.h"

#define TILE ((uint64_t)D3D12_TILED_RESOURCE_TILE_SIZE_IN_BYTES)

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t whole_tiles(uint64_t size) { return (size + TILE - 1) / TILE * TILE; }

static void *for_each_tile(uint64_t size, size_t item_size)
{
    void *items = calloc(size / TILE + 1, item_size);
    if (!items) fail("no memory for a table of tiles");
    return items;
}

/* ---- heaps ---- */

static STRUCT_METHOD(D3D12_HEAP_DESC, heap_desc, struct heap *self) { return STRUCT(self->desc); }

static void destroy_heap(struct heap *self)
{
    engine_free(self->data, self->desc.SizeInBytes, on_device(self));
    free(self->touched);
    if (on_device(self)) softdml_counters.allocated_bytes -= self->desc.SizeInBytes;
}

static struct class heap_class = {"ID3D12Heap", {&IID_ID3D12Heap}, {[ID3D12Heap_GetDesc] = heap_desc}, destroy_heap};

HRESULT create_heap(void *device, const D3D12_HEAP_DESC *desc, const GUID *iid, void **out)
{
    bool counted = desc->Properties.Type == D3D12_HEAP_TYPE_DEFAULT;
    if (counted && softdml_counters.allocated_bytes + desc->SizeInBytes > device_memory()) return E_OUTOFMEMORY;
    uint8_t *data = engine_allocate(desc->SizeInBytes, counted);
    if (!data) return E_OUTOFMEMORY;
    struct heap *self = *out = create_object(&heap_class, sizeof *self, device);
    self->desc = *desc;
    self->data = data;
    if (counted) {
        if (strict) self->touched = for_each_tile(desc->SizeInBytes, sizeof *self->touched);
        uint64_t allocated = softdml_counters.allocated_bytes += desc->SizeInBytes;
        if (allocated > softdml_counters.peak_bytes) softdml_counters.peak_bytes = allocated;
    }
    return S_OK;
}

void poison(struct span span)
{
    struct heap *heap = span.heap;
    for (uint64_t at = span.start / TILE * TILE; heap->touched && at < span.end; at += TILE) {
        if (heap->touched[at / TILE]) continue;
        heap->touched[at / TILE] = true;
        uint64_t size = least(TILE, heap->desc.SizeInBytes - at);
        engine_fill(&(struct view){heap->data + at, size, 1, 1, UNSIGNED}, (uint32_t[4]){0xFF});
    }
}

/* ---- resources ---- */

/* A reserved resource is address space alone, until tiles of heaps are mapped into it. This stands for its heap. */
static struct heap no_heap = {.desc.Properties.Type = D3D12_HEAP_TYPE_DEFAULT};

static STRUCT_METHOD(D3D12_RESOURCE_DESC, resource_desc, struct resource *self) { return STRUCT(self->desc); }
static UINT64 resource_address(struct resource *self) { return (uintptr_t)self->data; }

static HRESULT map(struct resource *self, UINT subresource, const void *range, void **out)
{
    if (out) *out = self->data;
    return S_OK;
}

static HRESULT heap_properties(struct resource *self, D3D12_HEAP_PROPERTIES *properties, UINT *flags)
{
    if (properties) *properties = self->heap->desc.Properties;
    if (flags) *flags = self->heap->desc.Flags;
    return S_OK;
}

static void destroy_resource(struct resource *self)
{
    if (!self->tiles) return (void)release(&self->heap->base);
    engine_free(self->data, whole_tiles(self->desc.Width), false);
    for (uint64_t at = 0; at < self->desc.Width; at += TILE) drop(self->tiles[at / TILE].heap);
    free(self->tiles);
}

struct span locate(const struct resource *self, uint64_t offset, uint64_t size)
{
    if (!self->tiles) {
        uint64_t start = self->data - self->heap->data + offset;
        return (struct span){self->heap, start, start + size};
    }
    const struct span *tile = &self->tiles[offset / TILE];
    struct span span = {tile->heap, tile->start + offset % TILE, tile->start + TILE};
    while (span.end - span.start < size && (++tile)->heap == span.heap && tile->start == span.end) span.end += TILE;
    span.end = least(span.end, span.start + size);
    return span;
}

static struct class resource_class = {"ID3D12Resource", {&IID_ID3D12Resource}, {
    [ID3D12Resource_Map] = map,
    [ID3D12Resource_Unmap] = ok,
    [ID3D12Resource_GetDesc] = resource_desc,
    [ID3D12Resource_GetGPUVirtualAddress] = resource_address,
    [ID3D12Resource_GetHeapProperties] = heap_properties,
}, destroy_resource};

static void *create_resource(void *device, const D3D12_RESOURCE_DESC *desc, struct heap *heap, uint8_t *data)
{
    struct resource *self = create_object(&resource_class, sizeof *self, device);
    self->desc = *desc;
    self->heap = heap;
    self->data = data;
    return self;
}

HRESULT create_placed(void *device, struct heap *heap, UINT64 offset, const D3D12_RESOURCE_DESC *desc, UINT state,
                      const void *clear, const GUID *iid, void **out)
{
    if (desc->Dimension != D3D12_RESOURCE_DIMENSION_BUFFER || offset + desc->Width > heap->desc.SizeInBytes)
        return E_INVALIDARG;
    retain(&heap->base);
    *out = create_resource(device, desc, heap, heap->data + offset);
    return S_OK;
}

HRESULT create_committed(void *device, const D3D12_HEAP_PROPERTIES *properties, UINT flags,
                         const D3D12_RESOURCE_DESC *desc, UINT state, const void *clear, const GUID *iid, void **out)
{
    void *heap;
    if (!desc->Width) return E_INVALIDARG;
    HRESULT result = create_heap(device, &(D3D12_HEAP_DESC){desc->Width, *properties, 0, flags}, NULL, &heap);
    if (result != S_OK) return result;
    result = create_placed(device, heap, 0, desc, state, clear, iid, out);
    release(heap);
    return result;
}

HRESULT create_reserved(void *device, const D3D12_RESOURCE_DESC *desc, UINT state, const void *clear, const GUID *iid,
                        void **out)
{
    uint8_t *data = setting("SOFTDML_BROKEN_TILES", 0) ? NULL : engine_allocate(whole_tiles(desc->Width), false);
    if (!data) return E_OUTOFMEMORY;
    struct resource *self = *out = create_resource(device, desc, &no_heap, data);
    self->tiles = for_each_tile(desc->Width, sizeof *self->tiles);
    return S_OK;
}

void map_tiles(void *queue, struct resource *resource, UINT regions, const D3D12_TILED_RESOURCE_COORDINATE *start,
               const D3D12_TILE_REGION_SIZE *size, struct heap *heap, UINT ranges, const void *flags,
               const UINT *first)
{
    if (regions != 1 || ranges != 1 || !start || !size) fail("only one range of tiles at a time is implemented");
    if (!heap) return;
    uint64_t to = start->X * TILE, from = *first * TILE, length = size->NumTiles * TILE;
    uint64_t reserved = whole_tiles(resource->desc.Width), available = heap->desc.SizeInBytes;
    if (to + length > reserved) return out_of_bounds("a mapping", to, length, reserved);
    if (from + length > available) return out_of_bounds("a mapping", from, length, available);
    for (uint64_t at = 0; at < length; at += TILE) {
        struct span *tile = &resource->tiles[(to + at) / TILE];
        if (tile->heap) softdml_finish(); /* work that was submitted earlier must see the old mapping */
        drop(tile->heap);
        *tile = (struct span){hold(heap), from + at, from + at + TILE};
    }
    engine_alias(resource->data + to, heap->data + from, length);
}

STRUCT_METHOD(D3D12_RESOURCE_ALLOCATION_INFO, allocation_info, void *device, UINT mask, UINT count,
              const D3D12_RESOURCE_DESC *descs)
{
    D3D12_RESOURCE_ALLOCATION_INFO info = {.Alignment = TILE};
    for (UINT i = 0; i < count; i++) info.SizeInBytes += whole_tiles(descs[i].Width);
    return STRUCT(info);
}
