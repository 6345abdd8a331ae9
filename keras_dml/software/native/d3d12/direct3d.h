/* The few Direct3D 12 types and constants that the adapter uses, so that building it needs no header package.
 * Names are Microsoft's. tests/software/test_declarations.py compares them with the real headers.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef int32_t HRESULT;
typedef uint32_t UINT, BOOL;
typedef uint64_t UINT64;

enum {
    S_OK = 0,
    S_FALSE = 1,
    E_NOTIMPL = (HRESULT)0x80004001,
    E_NOINTERFACE = (HRESULT)0x80004002,
    E_FAIL = (HRESULT)0x80004005,
    E_OUTOFMEMORY = (HRESULT)0x8007000E,
    E_INVALIDARG = (HRESULT)0x80070057,
    DXGI_ERROR_NOT_FOUND = (HRESULT)0x887A0002,
    DXGI_ERROR_UNSUPPORTED = (HRESULT)0x887A0004,
    DXGI_ERROR_DEVICE_HUNG = (HRESULT)0x887A0006,

    D3D_FEATURE_LEVEL_12_0 = 0xc000,
    D3D_SHADER_MODEL_6_2 = 0x62,
    D3D_ROOT_SIGNATURE_VERSION_1_0 = 1,
    D3D12_HEAP_TYPE_DEFAULT = 1, D3D12_HEAP_TYPE_UPLOAD = 2, D3D12_HEAP_TYPE_READBACK = 3,
    D3D12_RESOURCE_DIMENSION_BUFFER = 1,
    D3D12_ROOT_PARAMETER_TYPE_DESCRIPTOR_TABLE = 0,
    D3D12_DESCRIPTOR_HEAP_TYPE_CBV_SRV_UAV = 0,
    D3D12_DESCRIPTOR_RANGE_TYPE_UAV = 1,
    D3D12_DESCRIPTOR_RANGE_OFFSET_APPEND = -1,
    D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS = 4,
    D3D12_BUFFER_UAV_FLAG_RAW = 1,
    D3D12_QUERY_HEAP_TYPE_TIMESTAMP = 1,
    D3D12_QUERY_TYPE_TIMESTAMP = 2,

    D3D12_TILED_RESOURCE_TILE_SIZE_IN_BYTES = 65536,
    D3D12_CS_DISPATCH_MAX_THREAD_GROUPS_PER_DIMENSION = 65535,
    D3D12_REQ_BUFFER_RESOURCE_TEXEL_COUNT_2_TO_EXP = 27,
    D3D12_RAW_UAV_SRV_BYTE_ALIGNMENT = 16,

    D3D12_RESOURCE_STATE_COMMON = 0,
    D3D12_RESOURCE_STATE_UNORDERED_ACCESS = 0x8,
    D3D12_RESOURCE_STATE_COPY_DEST = 0x400,
    D3D12_RESOURCE_STATE_COPY_SOURCE = 0x800,
    D3D12_RESOURCE_STATE_GENERIC_READ = 0xac3,
    D3D12_RESOURCE_BARRIER_TYPE_TRANSITION = 0,
    D3D12_RESOURCE_BARRIER_TYPE_ALIASING = 1,
    D3D12_RESOURCE_BARRIER_TYPE_UAV = 2,
    D3D12_RESOURCE_BARRIER_FLAG_BEGIN_ONLY = 1,

    D3D12_FEATURE_D3D12_OPTIONS = 0,
    D3D12_FEATURE_FEATURE_LEVELS = 2,
    D3D12_FEATURE_FORMAT_SUPPORT = 3,
    D3D12_FEATURE_SHADER_MODEL = 7,
    D3D12_FEATURE_D3D12_OPTIONS1 = 8,
    D3D12_FEATURE_ROOT_SIGNATURE = 12,
    D3D12_FEATURE_D3D12_OPTIONS4 = 23,

    DXGI_FORMAT_UNKNOWN = 0,
    DXGI_FORMAT_R32G32B32A32_FLOAT = 2, DXGI_FORMAT_R32G32B32A32_UINT = 3, DXGI_FORMAT_R32G32B32A32_SINT = 4,
    DXGI_FORMAT_R16G16B16A16_FLOAT = 10, DXGI_FORMAT_R16G16B16A16_UINT = 12, DXGI_FORMAT_R16G16B16A16_SINT = 14,
    DXGI_FORMAT_R32G32_FLOAT = 16, DXGI_FORMAT_R32G32_UINT = 17, DXGI_FORMAT_R32G32_SINT = 18,
    DXGI_FORMAT_R8G8B8A8_UINT = 30, DXGI_FORMAT_R8G8B8A8_SINT = 32,
    DXGI_FORMAT_R16G16_FLOAT = 34, DXGI_FORMAT_R16G16_UINT = 36, DXGI_FORMAT_R16G16_SINT = 38,
    DXGI_FORMAT_R32_TYPELESS = 39, DXGI_FORMAT_R32_FLOAT = 41, DXGI_FORMAT_R32_UINT = 42, DXGI_FORMAT_R32_SINT = 43,
    DXGI_FORMAT_R8G8_UINT = 50, DXGI_FORMAT_R8G8_SINT = 52,
    DXGI_FORMAT_R16_FLOAT = 54, DXGI_FORMAT_R16_UINT = 57, DXGI_FORMAT_R16_SINT = 59,
    DXGI_FORMAT_R8_UINT = 62, DXGI_FORMAT_R8_SINT = 64,
};

typedef struct {
    uint32_t Data1;
    uint16_t Data2, Data3;
    uint8_t Data4[8];
} GUID;

/* ---- memory ---- */

typedef struct {
    UINT Type, CPUPageProperty, MemoryPoolPreference, CreationNodeMask, VisibleNodeMask;
} D3D12_HEAP_PROPERTIES;

typedef struct {
    UINT64 SizeInBytes;
    D3D12_HEAP_PROPERTIES Properties;
    UINT64 Alignment;
    UINT Flags;
} D3D12_HEAP_DESC;

typedef struct {
    UINT Count, Quality;
} DXGI_SAMPLE_DESC;

typedef struct {
    UINT Dimension;
    UINT64 Alignment, Width;
    UINT Height;
    uint16_t DepthOrArraySize, MipLevels;
    UINT Format;
    DXGI_SAMPLE_DESC SampleDesc;
    UINT Layout, Flags;
} D3D12_RESOURCE_DESC;

typedef struct {
    UINT64 SizeInBytes, Alignment;
} D3D12_RESOURCE_ALLOCATION_INFO;

typedef struct {
    UINT X, Y, Z, Subresource;
} D3D12_TILED_RESOURCE_COORDINATE;

typedef struct {
    UINT NumTiles;
    BOOL UseBox;
    UINT Width;
    uint16_t Height, Depth;
} D3D12_TILE_REGION_SIZE;

typedef struct {
    void *pResource;
    UINT Subresource, StateBefore, StateAfter;
} D3D12_RESOURCE_TRANSITION_BARRIER;

/* The other two kinds start with a resource as well. */
typedef struct {
    UINT Type, Flags;
    D3D12_RESOURCE_TRANSITION_BARRIER Transition;
} D3D12_RESOURCE_BARRIER;

typedef struct {
    UINT Type, Count, NodeMask;
} D3D12_QUERY_HEAP_DESC;

/* ---- descriptors ---- */

typedef struct {
    UINT Type, NumDescriptors, Flags, NodeMask;
} D3D12_DESCRIPTOR_HEAP_DESC;

typedef struct {
    UINT64 FirstElement;
    UINT NumElements, StructureByteStride;
    UINT64 CounterOffsetInBytes;
    UINT Flags;
} D3D12_BUFFER_UAV;

typedef struct {
    UINT Format, ViewDimension;
    D3D12_BUFFER_UAV Buffer;
} D3D12_UNORDERED_ACCESS_VIEW_DESC;

/* ---- root signatures, pipelines and queues ---- */

typedef struct {
    UINT NumDescriptorRanges;
    const void *pDescriptorRanges;
} D3D12_ROOT_DESCRIPTOR_TABLE1;

typedef struct {
    UINT ShaderRegister, RegisterSpace, Num32BitValues;
} D3D12_ROOT_CONSTANTS;

typedef struct {
    UINT ParameterType;
    union {
        D3D12_ROOT_DESCRIPTOR_TABLE1 DescriptorTable;
        D3D12_ROOT_CONSTANTS Constants;
    };
    UINT ShaderVisibility;
} D3D12_ROOT_PARAMETER1;

typedef struct {
    UINT NumParameters;
    const D3D12_ROOT_PARAMETER1 *pParameters;
    UINT NumStaticSamplers;
    const void *pStaticSamplers;
    UINT Flags;
} D3D12_ROOT_SIGNATURE_DESC1;

typedef struct {
    UINT Version;
    D3D12_ROOT_SIGNATURE_DESC1 Desc_1_1;
} D3D12_VERSIONED_ROOT_SIGNATURE_DESC;

typedef struct {
    const void *pShaderBytecode;
    size_t BytecodeLength;
} D3D12_SHADER_BYTECODE;

typedef struct {
    const void *pCachedBlob;
    size_t CachedBlobSizeInBytes;
} D3D12_CACHED_PIPELINE_STATE;

typedef struct {
    void *pRootSignature;
    D3D12_SHADER_BYTECODE CS;
    UINT NodeMask;
    D3D12_CACHED_PIPELINE_STATE CachedPSO;
    UINT Flags;
} D3D12_COMPUTE_PIPELINE_STATE_DESC;

typedef struct {
    UINT Type, Priority, Flags, NodeMask;
} D3D12_COMMAND_QUEUE_DESC;

/* ---- features ---- */

typedef struct {
    UINT NumFeatureLevels;
    const UINT *pFeatureLevelsRequested;
    UINT MaxSupportedFeatureLevel;
} D3D12_FEATURE_DATA_FEATURE_LEVELS;

typedef struct {
    UINT HighestShaderModel;
} D3D12_FEATURE_DATA_SHADER_MODEL;

typedef struct {
    UINT Format, Support1, Support2;
} D3D12_FEATURE_DATA_FORMAT_SUPPORT;

typedef struct {
    BOOL DoublePrecisionFloatShaderOps, OutputMergerLogicOp;
    UINT MinPrecisionSupport, TiledResourcesTier, ResourceBindingTier;
    BOOL PSSpecifiedStencilRefSupported, TypedUAVLoadAdditionalFormats, ROVsSupported;
    UINT ConservativeRasterizationTier, MaxGPUVirtualAddressBitsPerResource;
    BOOL StandardSwizzle64KBSupported;
    UINT CrossNodeSharingTier;
    BOOL CrossAdapterRowMajorTextureSupported;
    BOOL VPAndRTArrayIndexFromAnyShaderFeedingRasterizerSupportedWithoutGSEmulation;
    UINT ResourceHeapTier;
} D3D12_FEATURE_DATA_D3D12_OPTIONS;

typedef struct {
    BOOL WaveOps;
    UINT WaveLaneCountMin, WaveLaneCountMax, TotalLaneCount;
    BOOL ExpandedComputeResourceStates, Int64ShaderOps;
} D3D12_FEATURE_DATA_D3D12_OPTIONS1;

typedef struct {
    BOOL MSAA64KBAlignedTextureSupported;
    UINT SharedResourceCompatibilityTier;
    BOOL Native16BitShaderOpsSupported;
} D3D12_FEATURE_DATA_D3D12_OPTIONS4;

typedef struct {
    GUID Id;
    const void *Name;
    UINT InitializationDirtyState, ExecutionDirtyState;
} D3D12_META_COMMAND_DESC;

enum { D3D12_META_COMMAND_PARAMETER_TYPE_GPU_DESCRIPTOR_HANDLE_HEAP_TYPE_CBV_SRV_UAV = 4 };

typedef struct {
    const void *Name;
    UINT Type, Flags, RequiredResourceState, StructureOffset;
} D3D12_META_COMMAND_PARAMETER_DESC;
