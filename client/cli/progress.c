#include "client/cli/progress.h"

#include "client/cli/output.h"
#include "common/text.h"

#include <unistd.h>

#define REDRAW_INTERVAL (100 * MILLISECOND)
#define BAR_WIDTH 24

/* There is one terminal, so there is one bar. */
static struct {
    const char *label; /* NULL: nothing is to be shown */
    uint64_t total;
    uint64_t done;
    int64_t started;
    int64_t drawn;
    bool is_visible;
} bar;

void progress_start(const char *label, uint64_t total)
{
    progress_end();
    bar.label = isatty(STDERR_FILENO) ? label : NULL;
    bar.total = total;
    bar.done = 0;
    bar.started = bar.drawn = monotonic_now();
}

static void draw(int64_t elapsed)
{
    fprintf(stderr, "\r%s ", bar.label);
    if (bar.total) {
        double part = MIN((double)bar.done / (double)bar.total, 1.0);
        char cells[BAR_WIDTH + 1] = "";
        memset(cells, '#', (size_t)(part * BAR_WIDTH));
        fprintf(stderr, "[%-*s] %3.0f%% ", BAR_WIDTH, cells, part * 100);
    }
    if (bar.done)
        fprintf(stderr, "%s, %s/s", text_of_size(bar.done).text,
                text_of_size((uint64_t)((double)bar.done * SECOND / (double)elapsed)).text);
    else
        fputs(text_of_duration(elapsed).text, stderr);
    fputs("\033[K", stderr);
    fflush(stderr);
    bar.is_visible = true;
}

void progress_advance(uint64_t bytes)
{
    if (!bar.label)
        return;
    bar.done += bytes;
    int64_t now = monotonic_now();
    if (now - bar.drawn >= REDRAW_INTERVAL) {
        bar.drawn = now;
        draw(now - bar.started);
    }
}

void progress_of_file(void *label, uint64_t done, uint64_t total)
{
    if (done == 0)
        progress_start(label, total);
    else
        progress_advance(done - bar.done);
}

void progress_warn(void *label, const char *text)
{
    (void)label;
    const char *stage = bar.label;
    progress_end();
    print_line(stderr, "tensorctl: warning: %s", text);
    bar.label = stage;
}

void progress_note(const char *text)
{
    progress_end();
    bar.is_visible = isatty(STDERR_FILENO);
    if (bar.is_visible) {
        fputs(text, stderr);
        fflush(stderr);
    }
}

void progress_end(void)
{
    if (bar.is_visible) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
    }
    bar.is_visible = false;
    bar.label = NULL;
}
