#include "client/cli/shape.h"

#include "common/tensor.h"

#include <ctype.h>
#include <stdlib.h>

static const char *skip_spaces(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

bool shape_parse(const char *text, uint64_t *dims, size_t *rank, struct error *error)
{
    const char *at = skip_spaces(text);
    const char *closer = *at == '(' ? ")" : *at == '[' ? "]" : "";
    at = skip_spaces(at + strlen(closer));

    for (*rank = 0; isdigit((unsigned char)*at); (*rank)++) {
        if (*rank == TENSOR_DIMS_MAX)
            return error_set(error, STATUS_INVALID_ARGUMENT, "a shape has at most %d dimensions",
                             TENSOR_DIMS_MAX);
        char *end;
        dims[*rank] = strtoull(at, &end, 10);
        at = skip_spaces(end);
        at = skip_spaces(at + (*at == ',' || *at == 'x' || *at == 'X'));
    }
    if (strncmp(at, closer, strlen(closer)) == 0 && *skip_spaces(at + strlen(closer)) == '\0')
        return true;
    return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.100s\" is not a shape, such as 2,3",
                     text);
}
