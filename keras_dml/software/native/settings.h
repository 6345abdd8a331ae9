/* What the two libraries share: the SOFTDML_* settings, and what an adapter is. */
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include "platform/platform.h"

/* An IDXCoreAdapter, as dxcore.c makes it. */
struct adapter {
    const void *vtable;
    uint32_t luid;
};

/* A blank setting is unset. settings.py has refused anything else that is not a number, quoted or bare. */
static inline uint64_t setting(const char *name, uint64_t otherwise)
{
    char *text = getenv(name), *end;
    if (!text) return otherwise;
    text += strspn(text, "\"' \t\r\n");
    uint64_t value = strtoull(text, &end, 10);
    return end == text ? otherwise : value;
}

static inline uint64_t device_memory(void) { return setting("SOFTDML_MEMORY_MB", 8192) << 20; }
