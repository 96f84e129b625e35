#include "tests/integration/driver/driver.h"

#include <stdio.h>
#include <stdlib.h>

void die(const char *why)
{
    fprintf(stderr, "driver: %s\n", why);
    _Exit(2);
}

void *scratch_alloc(struct driver *driver, size_t size)
{
    void *memory = calloc(1, size + 1);
    if (!memory)
        die("out of memory");
    handles_add(&driver->scratch, memory);
    return memory;
}

uint64_t handles_add(struct handles *handles, void *item)
{
    if (handles->count == handles->capacity) {
        handles->capacity = 2 * handles->capacity + 16;
        handles->items = reallocarray(handles->items, handles->capacity, sizeof(void *));
        if (!handles->items)
            die("out of memory");
    }
    handles->items[handles->count++] = item;
    return handles->count;
}

void **handles_at(struct handles *handles, uint64_t number)
{
    if (number - 1 >= handles->count || !handles->items[number - 1])
        die("no such buffer or operation");
    return &handles->items[number - 1];
}

int64_t number_field(json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

const char *text_field(json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

struct bytes hex_field(struct driver *driver, json_t *object, const char *key)
{
    const char *text = text_field(object, key);
    if (!text)
        return (struct bytes){0};
    size_t size = strlen(text) / 2;
    uint8_t *data = scratch_alloc(driver, size);
    for (size_t i = 0; i < size; i++)
        data[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    return (struct bytes){data, size};
}

json_t *hex_of(const void *data, size_t size)
{
    static const char digits[] = "0123456789abcdef";
    const uint8_t *bytes = data;
    char *text = calloc(2, size + 1);
    if (!text)
        die("out of memory");
    for (size_t i = 0; i < size; i++) {
        text[2 * i] = digits[bytes[i] >> 4];
        text[2 * i + 1] = digits[bytes[i] & 15];
    }
    json_t *string = json_string_nocheck(text);
    free(text);
    return string;
}

json_t *outcome(tensord_status status, tensord_error *error)
{
    json_t *answer = json_pack("{ss}", "status", tensord_status_name(status));
    if (error) {
        json_object_set_new(answer, "message", json_string(tensord_error_message(error)));
        json_object_set_new(answer, "report", json_string(tensord_error_report(error)));
        json_object_set_new(answer, "json", json_loads(tensord_error_json(error), 0, NULL));
    }
    tensord_error_free(error);
    return answer;
}
