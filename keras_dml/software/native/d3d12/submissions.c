/* Hands submitted commands to the engine, and counts them. */
#include "adapter.h"

struct submission submit(struct object *queue, UINT type, UINT count, struct list **lists)
{
    struct submission self = {.skips_kernels = softdml_skip_kernels};
    if (strict && !validate(&self, queue, type, count, lists)) return self;
    for (UINT i = 0; i < count; i++) {
        retain(&lists[i]->recording->base);
        *APPEND(self.recordings) = lists[i]->recording;
    }
    return self;
}

static void run_copy(const struct copy *copy)
{
    if (copy->uploads) {
        softdml_counters.uploads++;
        softdml_counters.uploaded_bytes += copy->size;
    }
    if (copy->reads_back) {
        softdml_counters.readbacks++;
        softdml_counters.read_bytes += copy->size;
    }
    engine_copy(copy->to, copy->from, copy->size);
}

static void run_dispatch(const struct dispatch *dispatch)
{
    struct arguments arguments = {.strict = strict};
    memcpy(arguments.constants, dispatch->constants, sizeof arguments.constants);
    for (int i = 0; i < MAX_VIEWS; i++)
        if (dispatch->descriptors[i]) arguments.views[i] = dispatch->descriptors[i]->view;
    if (dispatch->meta) run_meta_command(dispatch, arguments.views);
    else engine_dispatch(dispatch->kernel, dispatch->groups, &arguments);
}

static void run_command(const struct command *command, bool skips_kernels)
{
    switch (command->kind) {
    case COPY: return run_copy(&command->copy);
    case FILL: return engine_fill(&command->fill.view, command->fill.values);
    case TIMESTAMP: return engine_timestamp(command->timestamp);
    case BARRIER: return;
    case DISPATCH:
        softdml_counters.dispatches++;
        if (!skips_kernels) run_dispatch(&command->dispatch);
    }
}

static bool is_unordered(const struct command *command) { return command->kind == DISPATCH || command->kind == FILL; }

/* If strict, dispatches and fills with nothing between them run from the last to the first. */
static void run_recording(const struct recording *recording, bool skips_kernels)
{
    const struct command *first = recording->commands.items, *end = first + recording->commands.count;
    for (const struct command *next; first < end; first = next) {
        next = first + 1;
        while (strict && next < end && is_unordered(first) && is_unordered(next)) next++;
        for (const struct command *command = next; command > first;) run_command(--command, skips_kernels);
    }
}

void run_submission(struct submission *self)
{
    for EACH(recording, self->recordings) {
        if (!softdml_device_removed) run_recording(*recording, self->skips_kernels);
        release(&(*recording)->base);
    }
    for EACH(descriptor, self->descriptors) (*descriptor)->users--;
    for EACH(object, self->objects) stop_using(*object);
    free(self->recordings.items);
    free(self->descriptors.items);
    free(self->objects.items);
}
