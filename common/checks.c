#include "common/checks.h"

#include "common/error.h"
#include "common/json.h"

#include <stdarg.h>

void checks_add(json_t *checks, const char *name, const char *remedy, const char *detail_format,
                ...)
{
    char detail[2 * ERROR_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, detail_format);
    vsnprintf(detail, sizeof(detail), detail_format, arguments);
    va_end(arguments);
    json_array_append_new(checks,
                          json_pack("{ss sb so so}", "check", name, "ok", !remedy, "detail",
                                    json_of_string(detail), "remedy", json_of_string(remedy)));
}
