/* The input is a CallStack from a peer. Whatever it is, it gives indented lines and valid JSON. */
#include "common/text.h"
#include "daemon/report/call_stack.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct call_stack stack;
    if (!call_stack_render(&stack, (struct bytes){data, size}, ROLE_FAILED))
        return 0;
    assert(utf8_is_valid(bytes_of_string(stack.text)));
    for (const char *at = stack.text; *at; at++)
        assert((uint8_t)*at >= ' ' || strncmp(at, "\n  ", 3) == 0);
    json_t *parsed = json_loads(stack.json_text, JSON_ALLOW_NUL, NULL);
    assert(json_equal(parsed, stack.json));
    json_decref(parsed);
    call_stack_release(&stack);
    return 0;
}
