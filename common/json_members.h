/* Reading and making the members of JSON objects. */
#pragma once

#include "common/tensor.h"

#include <jansson.h>

/* A member of an object: "", 0 or false where it is absent or of another type. */
const char *member_text(const json_t *object, const char *key);
double member_number(const json_t *object, const char *key);
long long member_integer(const json_t *object, const char *key);
bool member_is_true(const json_t *object, const char *key);

/* The dimensions as a list. NULL without memory. */
json_t *json_of_shape(const struct tensor_meta *meta);
