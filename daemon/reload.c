#include "daemon/reload.h"

#include "daemon/config/key_file.h"
#include "daemon/report/log.h"
#include "daemon/systemd.h"

static void read_files(struct job *job)
{
    struct reload *reload = CONTAINER_OF(job, struct reload, job);
    reload->is_good = config_can_be_read_again(reload->source, &reload->error) &&
                      config_load(reload->source, &reload->next, &reload->error) &&
                      key_file_load(&reload->next, &reload->keys, &reload->error);
}

static void apply(struct reload *reload)
{
    struct context *context = daemon_context(reload->daemon);
    const struct settings *settings = context->settings;
    context->counters.last_reload_failed =
        !reload->is_good || !config_keep_restart_keys(&reload->next, settings, &reload->error);
    if (context->counters.last_reload_failed) {
        log_error("reload failed, so the old settings stay in force: %s", reload->error.message);
    } else {
        daemon_reload(reload->daemon, &reload->next, &reload->keys);
        log_configure(settings->log_level, settings->log_format);
        config_log_ignored(settings);
        log_info("reloaded the settings");
    }
    systemd_notify_ready(context);
}

static void finish(struct job *job)
{
    struct reload *reload = CONTAINER_OF(job, struct reload, job);
    if (!reload->is_stopping)
        apply(reload);
    config_free(&reload->next);
    explicit_bzero(&reload->keys, sizeof(reload->keys));
    reload->is_reading = false;
    if (reload->is_asked_again)
        reload_start(reload);
}

void reload_start(struct reload *reload)
{
    /* The files may have changed after the worker read them. */
    reload->is_asked_again = reload->is_reading;
    if (reload->is_reading || reload->is_stopping)
        return;
    systemd_notify_reloading();
    reload->is_reading = true;
    reload->job = (struct job){.run = read_files, .finish = finish};
    workers_submit(daemon_context(reload->daemon)->workers, QUEUE_HOST, &reload->job);
}
