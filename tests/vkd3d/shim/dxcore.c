/* libdxcore.so: lists Vulkan's GPUs as DXCore's adapters, or its other devices if there is no GPU.
 * Every object is static, and counts no references.
 */
#include "shim.h"

enum { /* DXCoreAdapterProperty */
    LUID_OF_INSTANCE, DRIVER_VERSION, DESCRIPTION, HARDWARE_ID, KERNEL_MODEL, DEDICATED_MEMORY = 7, SYSTEM_MEMORY,
    SHARED_MEMORY, IS_HARDWARE = 11, IS_INTEGRATED, IS_DETACHABLE, HARDWARE_ID_PARTS,
};
enum { MEMORY_BUDGET = 1 }; /* DXCoreAdapterState */
enum { NVIDIA = 0x10DE };

static struct adapter adapters[MAX_ADAPTERS];
static uint32_t count;

static HRESULT query(void *self, const IID *iid, void **out) { return *out = self, S_OK; }
static int yes(void) { return 1; }
static int no(void) { return 0; }
static HRESULT unsupported(void) { return E_NOTIMPL; }
static HRESULT get_factory(void *self, const IID *iid, void **out);

/* ---- an adapter ---- */

typedef uint64_t property_value[32];

/* Gives its size, or 0 if there is no such property. */
static size_t read_property(struct adapter *self, uint32_t property, property_value value)
{
    memset(value, 0, sizeof(property_value));
    switch (property) {
    case LUID_OF_INSTANCE: return *value = self->index + 1, 8;
    case DRIVER_VERSION: return *value = self->driver, 8;
    case DESCRIPTION: return strlen(strcpy((char *)value, self->name)) + 1;
    case HARDWARE_ID: return *value = self->vendor | (uint64_t)self->device << 32, 16;
    case HARDWARE_ID_PARTS: return *value = self->vendor | (uint64_t)self->device << 32, 20;
    case KERNEL_MODEL: return *value = 3000, 4;
    case DEDICATED_MEMORY: return *value = self->memory, 8;
    case SYSTEM_MEMORY: case SHARED_MEMORY: return 8;
    case IS_HARDWARE: return *value = true, 1; /* torch-directml lists nothing else */
    case IS_INTEGRATED: return *value = self->integrated, 1;
    case IS_DETACHABLE: return 1;
    default: return 0;
    }
}

static bool has_property(struct adapter *self, uint32_t property)
{
    return read_property(self, property, (property_value){0});
}

static HRESULT property_size(struct adapter *self, uint32_t property, size_t *size)
{
    return (*size = read_property(self, property, (property_value){0})) ? S_OK : E_INVALIDARG;
}

static HRESULT get_property(struct adapter *self, uint32_t property, size_t capacity, void *out)
{
    property_value value;
    size_t size = read_property(self, property, value);
    if (!size || size > capacity) return E_INVALIDARG;
    memcpy(out, value, size);
    return S_OK;
}

/* The budget is the whole heap, whatever other programs use. */
static HRESULT query_state(struct adapter *self, uint32_t state, size_t in_size, const void *in, size_t size, void *out)
{
    memset(out, 0, size);
    if (state == MEMORY_BUDGET) *(uint64_t *)out = self->memory;
    return S_OK;
}

static const void *adapter_vtable[] = {
    query, yes, yes, yes, yes, has_property, get_property, property_size, yes, query_state, no, unsupported,
    get_factory,
};

/* ---- Vulkan's devices ---- */

/* DXCore's version has four numbers of 16 bits. NVIDIA packs Vulkan's in a way of its own. */
static uint64_t driver_version(uint32_t vendor, uint64_t packed)
{
    if (vendor == NVIDIA)
        return packed >> 22 << 48 | (packed >> 14 & 255) << 32 | (packed >> 6 & 255) << 16 | (packed & 63);
    return packed >> 22 << 48 | (packed >> 12 & 1023) << 32 | (packed & 4095) << 16;
}

/* What keras-dml caches holds for one name and version, so the name has the driver's, and vkd3d's version. */
static struct adapter describe(VkPhysicalDevice device, uint32_t index)
{
    VkPhysicalDeviceDriverProperties driver = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES};
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &driver};
    VkPhysicalDeviceProperties *facts = &all.properties;
    VkPhysicalDeviceMemoryProperties memory;
    unsigned major, minor;
    VK(vkGetPhysicalDeviceProperties2)(device, &all);
    VK(vkGetPhysicalDeviceMemoryProperties)(device, &memory);
    vkd3d_shader_get_version(&major, &minor);
    struct adapter self = {adapter_vtable, index, facts->vendorID, facts->deviceID};
    self.driver = driver_version(facts->vendorID, facts->driverVersion);
    self.integrated = facts->deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    snprintf(self.name, sizeof self.name, "%.128s, vkd3d %u.%u on Vulkan driver %.64s", facts->deviceName, major, minor,
             driver.driverName);
    for (VkMemoryHeap *heap = memory.memoryHeaps; heap < memory.memoryHeaps + memory.memoryHeapCount; heap++)
        if (heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT && heap->size > self.memory) self.memory = heap->size;
    return self;
}

static bool is_gpu(VkPhysicalDevice device)
{
    VkPhysicalDeviceProperties facts;
    VK(vkGetPhysicalDeviceProperties)(device, &facts);
    return facts.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;
}

static uint32_t gpus;

static void list_devices(void)
{
    VkInstance instance; /* It is kept: destroying it would unload the drivers. */
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    VkPhysicalDevice devices[MAX_ADAPTERS];
    uint32_t found = MAX_ADAPTERS;
    if (!dlopen(VULKAN, RTLD_NOW) || VK(vkCreateInstance)(&info, NULL, &instance)) return;
    if (VK(vkEnumeratePhysicalDevices)(instance, &found, devices) < 0) return;
    for (uint32_t index = 0; index < found; index++) gpus += is_gpu(devices[index]);
    for (uint32_t index = 0; index < found; index++)
        if (!gpus || is_gpu(devices[index])) adapters[count++] = describe(devices[index], index);
}

/* For .ci/vulkan, which brings in lavapipe if there is none. */
EXPORT uint32_t count_gpus(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_devices);
    return gpus;
}

/* ---- the list and the factory ---- */

static uint32_t adapter_count(void) { return count; }

static HRESULT get_adapter(void *self, uint32_t index, const IID *iid, void **out)
{
    return index < count ? query(&adapters[index], iid, out) : E_INVALIDARG;
}

static HRESULT create_list(void *self, uint32_t filters, const GUID *filter, const IID *iid, void **out)
{
    static const void *vtable[] = {query, yes, yes, get_adapter, adapter_count, no, get_factory, no, yes};
    static const void *list = vtable;
    return query(&list, iid, out);
}

static HRESULT adapter_by_luid(void *self, const LUID *luid, const IID *iid, void **out)
{
    uint32_t at = 0;
    while (at < count && adapters[at].index + 1 != luid->LowPart) at++;
    return get_adapter(self, at, iid, out);
}

static HRESULT get_factory(void *self, const IID *iid, void **out)
{
    static const void *vtable[] = {query, yes, yes, create_list, adapter_by_luid, no, unsupported, unsupported};
    static const void *factory = vtable;
    return query(&factory, iid, out);
}

EXPORT HRESULT DXCoreCreateAdapterFactory(const IID *iid, void **out)
{
    count_gpus();
    return get_factory(NULL, iid, out);
}
