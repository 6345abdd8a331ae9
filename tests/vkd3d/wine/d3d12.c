/* A d3d12.dll for Wine, around Linux's libvkd3d, which is newer than Wine's own copy and reads DXIL.
 * vkd3d's objects follow Microsoft's calling convention already, so they are handed out as they are.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <vkd3d.h>
#include <vkd3d_shader.h>

/* ---- threads and events: only a thread that Wine knows may set an event ---- */

BOOL WINAPI SetEvent(HANDLE event);
BOOL WINAPI CloseHandle(HANDLE handle);
DWORD WINAPI WaitForSingleObject(HANDLE handle, DWORD milliseconds);
HANDLE WINAPI CreateThread(void *security, size_t stack, void *start, void *argument, DWORD flags, DWORD *id);

struct task {
    PFN_vkd3d_thread function;
    void *argument;
};

static DWORD WINAPI run_task(struct task *task)
{
    task->function(task->argument);
    free(task);
    return 0;
}

static void *start_thread(PFN_vkd3d_thread function, void *argument)
{
    struct task *task = malloc(sizeof *task);
    if (!task) return NULL;
    *task = (struct task){function, argument};
    return CreateThread(NULL, 0, run_task, task, 0, NULL);
}

static HRESULT join_thread(void *thread)
{
    WaitForSingleObject(thread, UINT32_MAX);
    return CloseHandle(thread) ? S_OK : E_FAIL;
}

static HRESULT set_event(HANDLE event) { return SetEvent(event) ? S_OK : E_FAIL; }

/* ---- DirectML's DXIL asks for native 16-bit types even where it uses none, and vkd3d refuses that flag ---- */

/* In the bitcode, a shader's flags are a 4-bit abbreviation and then four 8-bit chunks, which can start at any bit. */
#define CHUNKS(bits) ((uint64_t)(bits) << 4)
#define NATIVE_16_BIT CHUNKS(0x08000000)
#define FLAGS_RECORD (5 | CHUNKS(0x808080) | NATIVE_16_BIT)
#define OTHER_FLAGS CHUNKS(0x01410128) /* doubles, raw buffers and the like */
#define RECORD_MASK ((1ull << 36) - 1)

static void clear_flag(uint8_t *bitcode, size_t size)
{
    for (uint8_t *at = bitcode; at + 8 <= bitcode + size; at++)
        for (int shift = 0; shift < 8; shift++) {
            uint64_t bits;
            memcpy(&bits, at, sizeof bits);
            if ((bits >> shift & RECORD_MASK & ~OTHER_FLAGS) != FLAGS_RECORD) continue;
            bits ^= NATIVE_16_BIT << shift;
            memcpy(at, &bits, sizeof bits);
        }
}

/* A copy of the shader without the flag, with a new checksum. */
static bool without_flag(D3D12_SHADER_BYTECODE shader, struct vkd3d_shader_code *result)
{
    void *copy = malloc(shader.BytecodeLength);
    struct vkd3d_shader_dxbc_desc container;
    if (!copy) return false;
    memcpy(copy, shader.pShaderBytecode, shader.BytecodeLength);
    bool done = !vkd3d_shader_parse_dxbc(&(struct vkd3d_shader_code){copy, shader.BytecodeLength}, 0, &container, NULL);
    if (done) {
        for (size_t i = 0; i < container.section_count; i++) {
            struct vkd3d_shader_dxbc_section_desc *part = &container.sections[i];
            if (!memcmp(&part->tag, "DXIL", 4)) clear_flag((uint8_t *)part->data.code, part->data.size);
        }
        done = !vkd3d_shader_serialize_dxbc(container.section_count, container.sections, result, NULL);
        vkd3d_shader_free_dxbc(&container);
    }
    free(copy);
    return done;
}

static struct ID3D12DeviceVtbl original;

static HRESULT WINAPI create_pipeline(ID3D12Device *device, const D3D12_COMPUTE_PIPELINE_STATE_DESC *desc, REFIID iid,
                                      void **out)
{
    struct vkd3d_shader_code shader;
    HRESULT result = original.CreateComputePipelineState(device, desc, iid, out);
    if (SUCCEEDED(result) || !without_flag(desc->CS, &shader)) return result;
    D3D12_COMPUTE_PIPELINE_STATE_DESC changed = *desc;
    changed.CS = (D3D12_SHADER_BYTECODE){shader.code, shader.size};
    result = original.CreateComputePipelineState(device, &changed, iid, out);
    vkd3d_shader_free_shader_code(&shader);
    return result;
}

/* All devices share one vtable, which is in read-only memory. */
static HRESULT patch(ID3D12Device *device)
{
    void **slot = (void **)&device->lpVtbl->CreateComputePipelineState;
    if (*slot == create_pipeline) return S_OK;
    if (mprotect((void *)((uintptr_t)slot / 4096 * 4096), 4096, PROT_READ | PROT_WRITE)) return E_FAIL;
    original = *device->lpVtbl;
    *slot = create_pipeline;
    return S_OK;
}

/* ---- exports ---- */

/* Every adapter is the first Vulkan device, so neither DXGI nor a display is needed. */
HRESULT WINAPI D3D12CreateDevice(IUnknown *adapter, D3D_FEATURE_LEVEL level, REFIID iid, void **out)
{
    struct vkd3d_instance_create_info instance = {
        .type = VKD3D_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
        .pfn_signal_event = set_event,
        .pfn_create_thread = start_thread,
        .pfn_join_thread = join_thread,
        .wchar_size = 2,
    };
    struct vkd3d_device_create_info device = {
        .type = VKD3D_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .minimum_feature_level = D3D_FEATURE_LEVEL_11_0,
        .instance_create_info = &instance,
        .adapter_luid = {1},
    };
    if (!out) return S_FALSE; /* the caller only asks whether it could */
    HRESULT result = vkd3d_create_device(&device, iid, out);
    return FAILED(result) ? result : patch(*out);
}

HRESULT WINAPI D3D12SerializeVersionedRootSignature(const D3D12_VERSIONED_ROOT_SIGNATURE_DESC *desc, ID3DBlob **out,
                                                    ID3DBlob **error)
{
    return vkd3d_serialize_versioned_root_signature(desc, out, error);
}
