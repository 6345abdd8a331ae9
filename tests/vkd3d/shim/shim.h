/* What the parts of the shim share.
 *
 * vkd3d's headers declare methods as Windows calls them (ms_abi). Those that we give out are called as in WSL, by
 * System V's convention, so their tables are plain arrays of functions.
 */
#pragma once
#define _GNU_SOURCE
#define COBJMACROS
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
/* The header's own declarations of our exports have the other convention. */
#define D3D12CreateDevice windows_create_device
#define D3D12SerializeVersionedRootSignature windows_serialize
#include <vkd3d.h>
#undef D3D12CreateDevice
#undef D3D12SerializeVersionedRootSignature
#include <vkd3d_shader.h>

#define EXPORT __attribute__((visibility("default")))
#define MAX_ADAPTERS 16
#define VULKAN "libvulkan.so.1"
#define VK(name) ((PFN_##name)dlsym(dlopen(VULKAN, RTLD_NOW), #name))

/* An IDXCoreAdapter. `index` counts Vulkan's physical devices, and the LUID is one more. */
struct adapter {
    const void *vtable;
    uint32_t index, vendor, device;
    uint64_t driver, memory;
    bool integrated;
    char name[256];
};

typedef struct vkd3d_shader_code bytecode;

HRESULT create_device(uint32_t index, const IID *iid, void **device);
/* Each gives a signed copy, which the caller frees; or nothing. */
bytecode signed_copy(bytecode container);
bytecode lowered(bytecode shader);
