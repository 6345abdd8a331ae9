/* libdxcore.so, or dxcore.dll: lists SOFTDML_ADAPTERS adapters. Every object is static, and counts no references. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include "d3d12/direct3d.h"
#include "settings.h"

#define MAX_ADAPTERS 16
#define MAX_PROPERTY_WORDS 8
#define BASIC_RENDER (MAX_ADAPTERS + 1) /* its LUID. The others have 1, 2 and so on */

/* Set to change the memory budget, in bytes. At 0 it is the whole of the device's memory. */
EXPORT uint64_t softdml_budget;

/* DXCoreAdapterProperty */
enum {
    LUID, DRIVER_VERSION, DESCRIPTION, HARDWARE_ID, KMD_VERSION,
    DEDICATED_MEMORY = 7, SYSTEM_MEMORY, SHARED_MEMORY,
    IS_HARDWARE = 11, IS_INTEGRATED, IS_DETACHABLE, HARDWARE_ID_PARTS,
};
/* DXCoreAdapterState */
enum { MEMORY_BUDGET = 1 };

static HRESULT query(void *self, const GUID *iid, void **out)
{
    *out = self;
    return S_OK;
}

static int yes(void) { return 1; }
static int no(void) { return 0; }
static HRESULT ok(void) { return S_OK; }
static HRESULT unsupported(void) { return E_NOTIMPL; }
static HRESULT get_factory(void *self, const GUID *iid, void **out);

#define IUNKNOWN query, yes, yes

/* ---- IDXCoreAdapter ---- */

static size_t describe(struct adapter *self, char *text)
{
    if (self->luid == BASIC_RENDER) return sprintf(text, "Microsoft Basic Render Driver") + 1;
    return sprintf(text, "Software Adapter %c", 'A' + self->luid - 1) + 1;
}

/* Gives the property's size, or 0 if there is no such property. */
static size_t read_property(struct adapter *self, UINT property, uint64_t value[MAX_PROPERTY_WORDS])
{
    memset(value, 0, MAX_PROPERTY_WORDS * sizeof *value);
    switch (property) {
    case LUID: *value = self->luid; return 8;
    case DRIVER_VERSION: *value = 1ull << 48; return 8;
    case DESCRIPTION: return describe(self, (char *)value);
    case HARDWARE_ID: case HARDWARE_ID_PARTS: /* both start with the vendor and the device */
        if (self->luid == BASIC_RENDER) *value = 0x1414 | 0x8Cull << 32;
        else *value = setting("SOFTDML_VENDOR", 0);
        return property == HARDWARE_ID ? 16 : 20;
    case KMD_VERSION: *value = 3000; return 4;
    case DEDICATED_MEMORY: *value = device_memory(); return 8;
    case SYSTEM_MEMORY: case SHARED_MEMORY: return 8;
    case IS_HARDWARE: *value = true; return 1; /* torch-directml lists nothing else */
    case IS_INTEGRATED: *value = setting("SOFTDML_INTEGRATED", 0) != 0; return 1;
    case IS_DETACHABLE: return 1;
    default: return 0;
    }
}

static bool has_attribute(struct adapter *self, const uint32_t *attribute)
{
    const uint32_t core_compute = 0x248e2800; /* how its GUID starts */
    return *attribute == core_compute || self->luid > setting("SOFTDML_COMPUTE_ONLY", 0);
}

static bool has_property(struct adapter *self, UINT property)
{
    return read_property(self, property, (uint64_t[MAX_PROPERTY_WORDS]){0});
}

static HRESULT property_size(struct adapter *self, UINT property, size_t *size)
{
    *size = read_property(self, property, (uint64_t[MAX_PROPERTY_WORDS]){0});
    return *size ? S_OK : E_INVALIDARG;
}

static HRESULT get_property(struct adapter *self, UINT property, size_t capacity, void *out)
{
    uint64_t value[MAX_PROPERTY_WORDS];
    size_t size = read_property(self, property, value);
    if (!size || size > capacity) return E_INVALIDARG;
    memcpy(out, value, size);
    return S_OK;
}

static HRESULT query_state(struct adapter *self, UINT state, size_t in_size, const void *in, size_t size, void *out)
{
    if (self->luid <= setting("SOFTDML_BROKEN_ADAPTERS", 0)) return E_INVALIDARG; /* so it cannot be opened */
    memset(out, 0, size);
    if (state == MEMORY_BUDGET) *(uint64_t *)out = softdml_budget ? softdml_budget : device_memory();
    return S_OK;
}

static const void *adapter_vtable[] = {
    IUNKNOWN,
    yes,           /* IsValid */
    has_attribute, /* IsAttributeSupported */
    has_property,  /* IsPropertySupported */
    get_property,  /* GetProperty */
    property_size, /* GetPropertySize */
    yes,           /* IsQueryStateSupported */
    query_state,   /* QueryState */
    no,            /* IsSetStateSupported */
    unsupported,   /* SetState */
    get_factory,   /* GetFactory */
};

/* ---- IDXCoreAdapterList ---- */

static bool lists_basic_render(void) { return setting("SOFTDML_BASIC_RENDER", 0); }

static UINT adapter_count(void)
{
    uint64_t count = setting("SOFTDML_ADAPTERS", 2);
    return (count < MAX_ADAPTERS ? count : MAX_ADAPTERS) + lists_basic_render();
}

static uint32_t luid_at(UINT index) { return !lists_basic_render() ? index + 1 : index ? index : BASIC_RENDER; }

static HRESULT get_adapter(void *self, UINT index, const GUID *iid, void **out)
{
    static struct adapter adapters[MAX_ADAPTERS + 1];
    if (index >= adapter_count()) return E_INVALIDARG;
    adapters[index] = (struct adapter){adapter_vtable, luid_at(index)};
    return query(&adapters[index], iid, out);
}

static const void *list_vtable[] = {
    IUNKNOWN,
    get_adapter,   /* GetAdapter */
    adapter_count, /* GetAdapterCount */
    no,            /* IsStale */
    get_factory,   /* GetFactory */
    ok,            /* Sort */
    yes,           /* IsAdapterPreferenceSupported */
};

/* ---- IDXCoreAdapterFactory ---- */

static HRESULT create_list(void *self, UINT count, const GUID *filter, const GUID *iid, void **out)
{
    static const void *list = list_vtable;
    return query(&list, iid, out);
}

static HRESULT adapter_by_luid(void *self, const uint32_t *luid, const GUID *iid, void **out)
{
    UINT index = 0;
    while (index < adapter_count() && luid_at(index) != *luid) index++;
    return get_adapter(self, index, iid, out);
}

static const void *factory_vtable[] = {
    IUNKNOWN,
    create_list,     /* CreateAdapterList */
    adapter_by_luid, /* GetAdapterByLuid */
    no,              /* IsNotificationTypeSupported */
    unsupported,     /* RegisterEventNotification */
    unsupported,     /* UnregisterEventNotification */
};

static HRESULT get_factory(void *self, const GUID *iid, void **out)
{
    static const void *factory = factory_vtable;
    return query(&factory, iid, out);
}

EXPORT HRESULT DXCoreCreateAdapterFactory(const GUID *iid, void **out) { return get_factory(NULL, iid, out); }
