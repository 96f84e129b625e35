#include "common/json_members.h"

const char *member_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

double member_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

long long member_integer(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

bool member_is_true(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

json_t *json_of_shape(const struct tensor_meta *meta)
{
    json_t *shape = json_array();
    for (size_t i = 0; i < meta->rank; i++) {
        if (json_array_append_new(shape, json_integer((json_int_t)meta->dims[i])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return shape;
}
