#include "daemon/report/reports.h"

#include "daemon/report/log.h"
#include "daemon/report/storms.h"

#include <stdlib.h>
#include <xxhash.h>

#define CACHED_STACKS 64

/* A storm repeats a few stacks, so each is rendered once. */
struct cached_stack {
    uint8_t *encoded;
    size_t size;
    struct call_stack stack;
};

struct reports {
    struct recent recent;
    struct storms *storms;
    struct cached_stack readers[CACHED_STACKS];
    struct cached_stack producers[CACHED_STACKS];
    char *text; /* of the last failure */
    char *json;
};

static void empty_slot(struct cached_stack *slot)
{
    free(slot->encoded);
    call_stack_release(&slot->stack);
    *slot = (struct cached_stack){0};
}

static const struct call_stack *rendered(struct cached_stack *cache, struct bytes encoded,
                                         enum stack_role usual_role)
{
    if (encoded.size == 0)
        return NULL;
    encoded.size = MIN(encoded.size, CALL_STACK_SIZE_MAX + 1); /* still too large, if it was */
    struct cached_stack *slot = &cache[XXH3_64bits(encoded.data, encoded.size) % CACHED_STACKS];
    if (bytes_equal(encoded, (struct bytes){slot->encoded, slot->size}))
        return &slot->stack;

    empty_slot(slot);
    slot->encoded = malloc(encoded.size);
    if (!slot->encoded || !call_stack_render(&slot->stack, encoded, usual_role))
        return NULL;
    memcpy(slot->encoded, encoded.data, encoded.size);
    slot->size = encoded.size;
    return &slot->stack;
}

static void log_and_keep(struct reports *reports, const struct report_parts *parts)
{
    json_t *report = render_json(parts);
    enum status status = parts->failure->status;
    if (!report || !reports->text) {
        log_message(level_of_failure(status), "transfer failed: %s", status_name(status));
        json_decref(report);
        return;
    }
    log_with_fields(level_of_failure(status), reports->text, "failure", report);
    json_object_set_new(report, "text", json_string(reports->text));
    storms_watch(reports->storms, parts, recent_add(&reports->recent, parts->failure, report));
    json_decref(report);
}

void reports_add(struct reports *reports, const struct failure *failure, struct report *report)
{
    struct report_parts parts = {
        .failure = failure,
        .reader = rendered(reports->readers, failure->reader_stack, ROLE_REQUESTED),
        .producer = rendered(reports->producers, failure->producer_stack, ROLE_FAILED),
    };
    bool is_new = !failure->is_plain_answer && !storms_absorb(reports->storms, &parts);
    free(reports->text);
    free(reports->json);
    reports->text = is_new || report ? render_text(&parts) : NULL;
    reports->json = report ? render_json_text(&parts) : NULL;
    if (is_new)
        log_and_keep(reports, &parts);
    if (report)
        *report = (struct report){reports->text, reports->json};
}

char *reports_recent(struct reports *reports, const char *user)
{
    storms_update_recent(reports->storms);
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    fputs("{\"failures\":", stream);
    recent_print(stream, &reports->recent, user);
    fputc('}', stream);
    bool is_whole = !ferror(stream);
    if (fclose(stream) == 0 && is_whole)
        return text;
    free(text);
    return NULL;
}

struct reports *reports_new(struct context *context, struct error *error)
{
    struct reports *reports = calloc(1, sizeof(*reports));
    if (reports)
        reports->storms = storms_new(context, &reports->recent);
    if (reports && reports->storms)
        return reports;
    free(reports);
    error_no_memory(error);
    return NULL;
}

void reports_free(struct reports *reports)
{
    if (!reports)
        return;
    storms_free(reports->storms);
    recent_clear(&reports->recent);
    for (size_t i = 0; i < CACHED_STACKS; i++) {
        empty_slot(&reports->readers[i]);
        empty_slot(&reports->producers[i]);
    }
    free(reports->text);
    free(reports->json);
    free(reports);
}
