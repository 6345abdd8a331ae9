/* The device: its features, and the table of what it can create. */
#include "adapter.h"

struct device {
    struct object base;
    uint32_t luid;
};

static STRUCT_METHOD(UINT64, device_luid, struct device *self) { return STRUCT(self->luid); }
static UINT node_count(void) { return 1; }
static HRESULT removed_reason(void) { return softdml_device_removed ? DXGI_ERROR_DEVICE_HUNG : S_OK; }

static HRESULT check_feature(void *self, UINT feature, void *data, UINT size)
{
    switch (feature) {
    case D3D12_FEATURE_FEATURE_LEVELS:
        ((D3D12_FEATURE_DATA_FEATURE_LEVELS *)data)->MaxSupportedFeatureLevel = D3D_FEATURE_LEVEL_12_0;
        break;
    case D3D12_FEATURE_SHADER_MODEL: {
        D3D12_FEATURE_DATA_SHADER_MODEL *model = data;
        if (model->HighestShaderModel > D3D_SHADER_MODEL_6_2) model->HighestShaderModel = D3D_SHADER_MODEL_6_2;
        break;
    }
    case D3D12_FEATURE_ROOT_SIGNATURE: /* whichever version was asked for */
        break;
    case D3D12_FEATURE_FORMAT_SUPPORT: {
        D3D12_FEATURE_DATA_FORMAT_SUPPORT *format = data;
        format->Support1 = format->Support2 = UINT32_MAX;
        break;
    }
    case D3D12_FEATURE_D3D12_OPTIONS:
        *(D3D12_FEATURE_DATA_D3D12_OPTIONS *)data = (D3D12_FEATURE_DATA_D3D12_OPTIONS){
            .DoublePrecisionFloatShaderOps = setting("SOFTDML_FLOAT64", 1),
            .TiledResourcesTier = engine_alias && setting("SOFTDML_TILED", 1) ? 2 : 0,
            .ResourceBindingTier = 3,
            .TypedUAVLoadAdditionalFormats = true,
            .MaxGPUVirtualAddressBitsPerResource = 40,
            .ResourceHeapTier = 2,
        };
        break;
    case D3D12_FEATURE_D3D12_OPTIONS1:
        *(D3D12_FEATURE_DATA_D3D12_OPTIONS1 *)data = (D3D12_FEATURE_DATA_D3D12_OPTIONS1){
            .WaveOps = false,
            .WaveLaneCountMin = 32,
            .WaveLaneCountMax = 32,
            .TotalLaneCount = 1024,
            .ExpandedComputeResourceStates = true,
            .Int64ShaderOps = setting("SOFTDML_INT64", 1),
        };
        break;
    case D3D12_FEATURE_D3D12_OPTIONS4:
        *(D3D12_FEATURE_DATA_D3D12_OPTIONS4 *)data = (D3D12_FEATURE_DATA_D3D12_OPTIONS4){
            .Native16BitShaderOpsSupported = setting("SOFTDML_FLOAT16", 1),
        };
        break;
    default:
        memset(data, 0, size);
    }
    return S_OK;
}

static struct class device_class = {"ID3D12Device", {
    &IID_ID3D12Device, &IID_ID3D12Device1, &IID_ID3D12Device2, &IID_ID3D12Device3, &IID_ID3D12Device4,
    &IID_ID3D12Device5,
}, {
    [ID3D12Device5_GetNodeCount] = node_count,
    [ID3D12Device5_CreateCommandQueue] = create_queue,
    [ID3D12Device5_CreateCommandAllocator] = create_allocator,
    [ID3D12Device5_CreateComputePipelineState] = create_pipeline,
    [ID3D12Device5_CreateCommandList] = create_list,
    [ID3D12Device5_CheckFeatureSupport] = check_feature,
    [ID3D12Device5_CreateDescriptorHeap] = create_descriptors,
    [ID3D12Device5_GetDescriptorHandleIncrementSize] = view_size,
    [ID3D12Device5_CreateRootSignature] = create_signature,
    [ID3D12Device5_CreateUnorderedAccessView] = create_view,
    [ID3D12Device5_CopyDescriptorsSimple] = copy_views,
    [ID3D12Device5_GetResourceAllocationInfo] = allocation_info,
    [ID3D12Device5_CreateCommittedResource] = create_committed,
    [ID3D12Device5_CreateHeap] = create_heap,
    [ID3D12Device5_CreatePlacedResource] = create_placed,
    [ID3D12Device5_CreateReservedResource] = create_reserved,
    [ID3D12Device5_MakeResident] = ok,
    [ID3D12Device5_Evict] = ok,
    [ID3D12Device5_CreateFence] = create_fence,
    [ID3D12Device5_GetDeviceRemovedReason] = removed_reason,
    [ID3D12Device5_CreateQueryHeap] = create_queries,
    [ID3D12Device5_GetAdapterLuid] = device_luid,
    [ID3D12Device5_EnumerateMetaCommands] = enumerate_meta_commands,
    [ID3D12Device5_EnumerateMetaCommandParameters] = describe_meta_command,
    [ID3D12Device5_CreateMetaCommand] = create_meta_command,
}};

EXPORT HRESULT D3D12CreateDevice(const struct adapter *adapter, UINT level, const GUID *iid, void **out)
{
    if (!out) return S_FALSE; /* the caller only asks whether it could */
    struct device *self = *out = create_object(&device_class, sizeof *self, NULL);
    self->luid = adapter ? adapter->luid : 1;
    retain(&self->base); /* children keep no reference, so a device lives as long as the process */
    return S_OK;
}
