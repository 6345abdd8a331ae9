/* Opens a device of vkd3d's, and prepares shaders for it. */
#include "shim.h"
#include <errno.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* In WSL an event is an eventfd. */
static HRESULT set_event(HANDLE event) { return write((intptr_t)event, &(uint64_t){1}, 8) < 0 ? E_FAIL : S_OK; }

HRESULT create_device(uint32_t index, const IID *iid, void **out)
{
    struct vkd3d_instance *instance;
    struct vkd3d_instance_create_info wanted = {
        .type = VKD3D_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
        .pfn_signal_event = set_event,
        .wchar_size = 4,
    };
    HRESULT result = vkd3d_create_instance(&wanted, &instance);
    if (FAILED(result)) return result;
    VkPhysicalDevice devices[MAX_ADAPTERS];
    uint32_t count = MAX_ADAPTERS;
    if (VK(vkEnumeratePhysicalDevices)(vkd3d_instance_get_vk_instance(instance), &count, devices) < 0 || index >= count)
        return E_FAIL;
    struct vkd3d_device_create_info device = {
        .type = VKD3D_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .minimum_feature_level = D3D_FEATURE_LEVEL_11_0,
        .instance = instance,
        .vk_physical_device = devices[index],
        .adapter_luid = {index + 1},
    };
    return vkd3d_create_device(&device, iid, out);
}

bytecode signed_copy(bytecode container)
{
    bytecode result = {0};
    struct vkd3d_shader_dxbc_desc parts;
    if (!vkd3d_shader_parse_dxbc(&container, VKD3D_SHADER_PARSE_DXBC_IGNORE_CHECKSUM, &parts, NULL)) {
        vkd3d_shader_serialize_dxbc(parts.section_count, parts.sections, &result, NULL);
        vkd3d_shader_free_dxbc(&parts);
    }
    return result;
}

/* Runs the module `lower`, which lies beside this library, from one file to another. */
static bool run_lower(int input, int output)
{
    Dl_info library;
    char folder[4096];
    dladdr(run_lower, &library);
    snprintf(folder, sizeof folder, "%s", library.dli_fname);
    *strrchr(folder, '/') = 0;
    char *command[] = {"python3", "-ESm", "lower", NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, folder);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    pid_t child;
    int status = 1;
    if (!posix_spawnp(&child, *command, &actions, NULL, command, environ))
        while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    posix_spawn_file_actions_destroy(&actions);
    return status == 0;
}

bytecode lowered(bytecode shader)
{
    bytecode result = {0};
    int input = memfd_create("shader", MFD_CLOEXEC), output = memfd_create("lowered", MFD_CLOEXEC);
    if (pwrite(input, shader.code, shader.size, 0) == shader.size && run_lower(input, output)) {
        size_t size = lseek(output, 0, SEEK_END);
        void *code = malloc(size);
        if (code && pread(output, code, size, 0) == size) result = signed_copy((bytecode){code, size});
        free(code);
    }
    close(input);
    close(output);
    return result;
}
