/* An encoded CallStack, made ready for a report. A peer may have sent it, so it is not trusted. */
#pragma once

#include "daemon/report/failure.h"

#include <jansson.h>

#define CALL_STACK_BUDGET_MAX (24 * KIB)
#define CALL_STACK_SIZE_MAX (CALL_STACK_BUDGET_MAX + TENSOR_FAILURE_ORIGIN_MAX + KIB)
#define CALL_STACK_FRAMES_MAX 64

struct call_stack {
    char *text; /* escaped and indented lines, each after a line break */
    json_t *json;
    char *json_text;
    uint64_t likeness; /* the same for the same code on the same host, in whichever process */
};

/* Bytes that are no CallStack give one that says so, in the role `usual_role`. False without
 * memory, and then `stack` is empty. */
bool call_stack_render(struct call_stack *stack, struct bytes encoded, enum stack_role usual_role);

void call_stack_release(struct call_stack *stack);
