/* The identifiers and vtable slots of the Direct3D 12 interfaces that the adapter implements. */
#pragma once
#include "direct3d.h"

#define INTERFACE(name, a, b, c, ...) static const GUID IID_##name __attribute__((unused)) = {a, b, c, {__VA_ARGS__}};

INTERFACE(IUnknown, 0x00000000, 0x0000, 0x0000, 0xc0, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x46)
INTERFACE(ID3D12Object, 0xc4fec28f, 0x7966, 0x4e95, 0x9f, 0x94, 0xf4, 0x31, 0xcb, 0x56, 0xc3, 0xb8)
INTERFACE(ID3D12DeviceChild, 0x905db94b, 0xa00c, 0x4140, 0x9d, 0xf5, 0x2b, 0x64, 0xca, 0x9e, 0xa3, 0x57)
INTERFACE(ID3D12Pageable, 0x63ee58fb, 0x1268, 0x4835, 0x86, 0xda, 0xf0, 0x08, 0xce, 0x62, 0xf0, 0xd6)
INTERFACE(ID3D12Heap, 0x6b3b2502, 0x6e51, 0x45b3, 0x90, 0xee, 0x98, 0x84, 0x26, 0x5e, 0x8d, 0xf3)
INTERFACE(ID3D12Resource, 0x696442be, 0xa72e, 0x4059, 0xbc, 0x79, 0x5b, 0x5c, 0x98, 0x04, 0x0f, 0xad)
INTERFACE(ID3D12DescriptorHeap, 0x8efb471d, 0x616c, 0x4f49, 0x90, 0xf7, 0x12, 0x7b, 0xb7, 0x63, 0xfa, 0x51)
INTERFACE(ID3D12QueryHeap, 0x0d9658ae, 0xed45, 0x469e, 0xa6, 0x1d, 0x97, 0x0e, 0xc5, 0x83, 0xca, 0xb4)
INTERFACE(ID3D12RootSignature, 0xc54a6b66, 0x72df, 0x4ee8, 0x8b, 0xe5, 0xa9, 0x46, 0xa1, 0x42, 0x92, 0x14)
INTERFACE(ID3D12PipelineState, 0x765a30f3, 0xf624, 0x4c6f, 0xa8, 0x28, 0xac, 0xe9, 0x48, 0x62, 0x24, 0x45)
INTERFACE(ID3D12CommandAllocator, 0x6102dee4, 0xaf59, 0x4b09, 0xb9, 0x99, 0xb4, 0x4d, 0x73, 0xf0, 0x9b, 0x24)
INTERFACE(ID3D12CommandList, 0x7116d91c, 0xe7e4, 0x47ce, 0xb8, 0xc6, 0xec, 0x81, 0x68, 0xf4, 0x37, 0xe5)
INTERFACE(ID3D12GraphicsCommandList, 0x5b160d0f, 0xac1b, 0x4185, 0x8b, 0xa8, 0xb3, 0xae, 0x42, 0xa5, 0xa4, 0x55)
INTERFACE(ID3D12GraphicsCommandList4, 0x8754318e, 0xd3a9, 0x4541, 0x98, 0xcf, 0x64, 0x5b, 0x50, 0xdc, 0x48, 0x74)
INTERFACE(ID3D12MetaCommand, 0xdbb84c27, 0x36ce, 0x4fc9, 0xb8, 0x01, 0xf0, 0x48, 0xc4, 0x6a, 0xc5, 0x70)
INTERFACE(ID3D12Fence, 0x0a753dcf, 0xc4d8, 0x4b91, 0xad, 0xf6, 0xbe, 0x5a, 0x60, 0xd9, 0x5a, 0x76)
INTERFACE(ID3D12CommandQueue, 0x0ec870a6, 0x5d7e, 0x4c22, 0x8c, 0xfc, 0x5b, 0xaa, 0xe0, 0x76, 0x16, 0xed)
INTERFACE(ID3D12Device, 0x189819f1, 0x1db6, 0x4b57, 0xbe, 0x54, 0x18, 0x21, 0x33, 0x9b, 0x85, 0xf7)
INTERFACE(ID3D12Device1, 0x77acce80, 0x638e, 0x4e65, 0x88, 0x95, 0xc1, 0xf2, 0x33, 0x86, 0x86, 0x3e)
INTERFACE(ID3D12Device2, 0x30baa41e, 0xb15b, 0x475c, 0xa0, 0xbb, 0x1a, 0xf5, 0xc5, 0xb6, 0x43, 0x28)
INTERFACE(ID3D12Device3, 0x81dadc15, 0x2bad, 0x4392, 0x93, 0xc5, 0x10, 0x13, 0x45, 0xc4, 0xaa, 0x98)
INTERFACE(ID3D12Device4, 0xe865df17, 0xa9ee, 0x46f9, 0xa4, 0x63, 0x30, 0x98, 0x31, 0x5a, 0xa2, 0xe5)
INTERFACE(ID3D12Device5, 0x8b4f173b, 0x2fea, 0x4b80, 0x8f, 0x58, 0x43, 0x07, 0x19, 0x1a, 0xb9, 0x5d)

/* Each method's slot in its interface's vtable. */
enum {
    IUnknown_QueryInterface = 0,
    IUnknown_AddRef = 1,
    IUnknown_Release = 2,

    ID3D12Object_GetPrivateData = 3,
    ID3D12Object_SetPrivateData = 4,
    ID3D12Object_SetPrivateDataInterface = 5,
    ID3D12Object_SetName = 6,

    ID3D12DeviceChild_GetDevice = 7,

    ID3D10Blob_GetBufferPointer = 3,
    ID3D10Blob_GetBufferSize = 4,

    ID3D12Heap_GetDesc = 8,

    ID3D12Resource_Map = 8,
    ID3D12Resource_Unmap = 9,
    ID3D12Resource_GetDesc = 10,
    ID3D12Resource_GetGPUVirtualAddress = 11,
    ID3D12Resource_GetHeapProperties = 14,

    ID3D12DescriptorHeap_GetDesc = 8,
    ID3D12DescriptorHeap_GetCPUDescriptorHandleForHeapStart = 9,
    ID3D12DescriptorHeap_GetGPUDescriptorHandleForHeapStart = 10,

    ID3D12CommandAllocator_Reset = 8,

    ID3D12GraphicsCommandList_GetType = 8,
    ID3D12GraphicsCommandList_Close = 9,
    ID3D12GraphicsCommandList_Reset = 10,
    ID3D12GraphicsCommandList_Dispatch = 14,
    ID3D12GraphicsCommandList_CopyBufferRegion = 15,
    ID3D12GraphicsCommandList_CopyResource = 17,
    ID3D12GraphicsCommandList_SetPipelineState = 25,
    ID3D12GraphicsCommandList_ResourceBarrier = 26,
    ID3D12GraphicsCommandList_SetDescriptorHeaps = 28,
    ID3D12GraphicsCommandList_SetComputeRootSignature = 29,
    ID3D12GraphicsCommandList_SetComputeRootDescriptorTable = 31,
    ID3D12GraphicsCommandList_SetComputeRoot32BitConstant = 33,
    ID3D12GraphicsCommandList_SetComputeRoot32BitConstants = 35,
    ID3D12GraphicsCommandList_ClearUnorderedAccessViewUint = 49,
    ID3D12GraphicsCommandList_EndQuery = 53,
    ID3D12GraphicsCommandList_ResolveQueryData = 54,
    ID3D12GraphicsCommandList_SetMarker = 56,
    ID3D12GraphicsCommandList_BeginEvent = 57,
    ID3D12GraphicsCommandList_EndEvent = 58,
    ID3D12GraphicsCommandList4_InitializeMetaCommand = 70,
    ID3D12GraphicsCommandList4_ExecuteMetaCommand = 71,

    ID3D12MetaCommand_GetRequiredParameterResourceSize = 8,

    ID3D12Fence_GetCompletedValue = 8,
    ID3D12Fence_SetEventOnCompletion = 9,
    ID3D12Fence_Signal = 10,

    ID3D12CommandQueue_UpdateTileMappings = 8,
    ID3D12CommandQueue_ExecuteCommandLists = 10,
    ID3D12CommandQueue_SetMarker = 11,
    ID3D12CommandQueue_BeginEvent = 12,
    ID3D12CommandQueue_EndEvent = 13,
    ID3D12CommandQueue_Signal = 14,
    ID3D12CommandQueue_Wait = 15,
    ID3D12CommandQueue_GetTimestampFrequency = 16,
    ID3D12CommandQueue_GetDesc = 18,

    ID3D12Device5_GetNodeCount = 7,
    ID3D12Device5_CreateCommandQueue = 8,
    ID3D12Device5_CreateCommandAllocator = 9,
    ID3D12Device5_CreateComputePipelineState = 11,
    ID3D12Device5_CreateCommandList = 12,
    ID3D12Device5_CheckFeatureSupport = 13,
    ID3D12Device5_CreateDescriptorHeap = 14,
    ID3D12Device5_GetDescriptorHandleIncrementSize = 15,
    ID3D12Device5_CreateRootSignature = 16,
    ID3D12Device5_CreateUnorderedAccessView = 19,
    ID3D12Device5_CopyDescriptorsSimple = 24,
    ID3D12Device5_GetResourceAllocationInfo = 25,
    ID3D12Device5_CreateCommittedResource = 27,
    ID3D12Device5_CreateHeap = 28,
    ID3D12Device5_CreatePlacedResource = 29,
    ID3D12Device5_CreateReservedResource = 30,
    ID3D12Device5_MakeResident = 34,
    ID3D12Device5_Evict = 35,
    ID3D12Device5_CreateFence = 36,
    ID3D12Device5_GetDeviceRemovedReason = 37,
    ID3D12Device5_CreateQueryHeap = 39,
    ID3D12Device5_GetAdapterLuid = 43,
    ID3D12Device5_EnumerateMetaCommands = 59,
    ID3D12Device5_EnumerateMetaCommandParameters = 60,
    ID3D12Device5_CreateMetaCommand = 61,
};
