/* The lists of what is alive, which catch stale handles and leaks. */
#include "tests/gpu/driver/driver.h"

struct object_list objects[KINDS];

void *object_new(enum kind kind, size_t size, struct context *context)
{
    struct object *object = zeroed(size);
    *object =
        (struct object){.context = context, .made_by = caller.call, .by_library = !caller.as_test};
    LIST_INSERT_HEAD(&objects[kind], object, link);
    return object;
}

void object_free(void *object)
{
    LIST_REMOVE((struct object *)object, link);
    free(object);
}

void *object_of(enum kind kind, const void *handle)
{
    EACH (object, object, kind)
        if (object == handle && object->made_by)
            return object;
    broken("the handle %p was destroyed, or never made", handle);
}

int64_t objects_alive(bool only_library)
{
    int64_t count = 0;
    EACH (context, context, CONTEXT)
        count += context->retains[true] + (only_library ? 0 : context->retains[false]);
    for (enum kind kind = CONTEXT + 1; kind < KINDS; kind++)
        EACH (object, object, kind)
            count += object->made_by && (object->by_library || !only_library);
    return count;
}

void objects_must_be_gone(const struct context *context)
{
    for (int kind = KINDS - 1; kind >= 0; kind--)
        EACH (object, object, kind)
            if (object->made_by && (!context || object->context == context))
                broken("what %s made is left behind", object->made_by);
}
