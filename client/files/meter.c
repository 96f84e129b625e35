#include "client/files/meter.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct meter meter_for(const struct tensord_file_options *options)
{
    return (struct meter){.on_progress = options->on_progress,
                          .should_stop = options->should_stop,
                          .on_warning = options->on_warning,
                          .context = options->context};
}

void meter_start(struct meter *meter, uint64_t total)
{
    meter->is_started = true;
    meter->done = 0;
    meter->total = total;
    if (meter->on_progress)
        meter->on_progress(meter->context, 0, total);
}

void meter_advance(struct meter *meter, uint64_t bytes)
{
    if (!meter || !meter->is_started || bytes == 0)
        return;
    meter->done += bytes;
    if (meter->on_progress)
        meter->on_progress(meter->context, meter->done, meter->total);
}

bool meter_is_stopped(struct meter *meter)
{
    if (meter && meter->should_stop && !meter->is_stopped)
        meter->is_stopped = meter->should_stop(meter->context);
    return meter && meter->is_stopped;
}

void meter_warn(const struct meter *meter, const char *format, ...)
{
    if (!meter || !meter->on_warning)
        return;
    va_list arguments;
    va_start(arguments, format);
    char *text;
    if (vasprintf(&text, format, arguments) >= 0) {
        meter->on_warning(meter->context, text);
        free(text);
    }
    va_end(arguments);
}

bool meter_check(struct meter *meter, struct error *error)
{
    return !meter_is_stopped(meter) ||
           error_set(error, STATUS_CANCELLED, "the caller has asked to stop");
}
