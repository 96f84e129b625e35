/* Queued work runs only when a thread waits for it or has polled for a while, and then only what
 * that thread needs. So whatever forgets to wait sees old bytes every time. */
#include <signal.h>

#include "tests/gpu/driver/driver.h"

#define MOST_IDLE_POLLS 3

struct work *work_new(void (*run)(struct work *work), size_t pieces)
{
    struct work *work = zeroed(sizeof *work + pieces * sizeof(struct piece));
    work->run = run;
    work->count = pieces;
    work->by_library = run && !caller.as_test;
    return work;
}

static void work_free(struct work *work)
{
    free(work->after);
    free(work);
}

static struct mark end_of(const struct stream *stream)
{
    return (struct mark){stream->id, stream->queued};
}

static bool reached(struct mark mark)
{
    struct stream *stream = stream_numbered(mark.stream);
    return !stream || stream->done >= mark.count;
}

void work_after(struct work *work, struct mark mark)
{
    if (reached(mark))
        return;
    work->after = reallocarray(work->after, work->after_count + 1, sizeof mark);
    if (!work->after)
        broken("no memory");
    work->after[work->after_count++] = mark;
}

/* The legacy stream and the blocking streams of its context wait for each other. */
static bool tied(const struct stream *a, const struct stream *b)
{
    return a->object.context == b->object.context &&
           ((a->legacy && b->blocking) || (a->blocking && b->legacy));
}

struct mark work_queue(struct stream *stream, struct work *work)
{
    if (stream->capture) {
        work_free(work); /* it went into the graph, and nothing launches graphs */
        return (struct mark){0};
    }
    EACH (stream, other, STREAM)
        if (tied(stream, other))
            work_after(work, end_of(other));
    work->context = stream->object.context;
    levels.queued += work->by_library;
    STAILQ_INSERT_TAIL(&stream->queue, work, link);
    stream->queued++;
    return end_of(stream);
}

struct mark work_so_far(struct stream *stream)
{
    EACH (stream, other, STREAM)
        if (stream->legacy && tied(stream, other) && !reached(end_of(other)))
            return work_queue(stream, work_new(NULL, 0));
    return end_of(stream);
}

static void end_first(struct stream *stream)
{
    struct work *work = STAILQ_FIRST(&stream->queue);
    STAILQ_REMOVE_HEAD(&stream->queue, link);
    levels.queued -= work->by_library;
    work_free(work);
    stream->done++;
    pthread_cond_broadcast(&driver_changed);
}

void work_drop(struct stream *stream)
{
    while (!STAILQ_EMPTY(&stream->queue))
        end_first(stream);
}

static bool step_towards(struct mark mark);

static bool all_reached(const struct mark *marks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!reached(marks[i]))
            return false;
    return true;
}

static bool step_towards_any(const struct mark *marks, size_t count)
{
    size_t first = count ? random_below(count) : 0;
    for (size_t i = 0; i < count; i++)
        if (step_towards(marks[(first + i) % count]))
            return true;
    return false;
}

/* Runs one piece of work that `mark` needs. False if there is none, or all of it is held. */
static bool step_towards(struct mark mark)
{
    if (reached(mark))
        return false;
    struct stream *stream = stream_numbered(mark.stream);
    struct work *work = STAILQ_FIRST(&stream->queue);
    if (!all_reached(work->after, work->after_count))
        return step_towards_any(work->after, work->after_count);
    if (work->on_host)
        return false;
    if (work->run && stream->object.by_library && library_allowance >= 0) {
        if (!library_allowance)
            return false;
        library_allowance--;
    }
    if (work->run)
        work->run(work);
    end_first(stream);
    return true;
}

static void wait_for_all(const struct mark *marks, size_t count)
{
    while (!all_reached(marks, count)) {
        if (step_towards_any(marks, count))
            continue;
        levels.waiting_threads += !caller.as_test;
        pthread_cond_wait(&driver_changed, &driver_lock);
        levels.waiting_threads -= !caller.as_test;
    }
}

void work_wait(struct mark mark)
{
    wait_for_all(&mark, 1);
}

bool work_poll(struct mark mark, unsigned *polls_left)
{
    if (reached(mark))
        return true;
    if (!*polls_left)
        *polls_left = 1 + random_below(MOST_IDLE_POLLS + 1);
    if (!--*polls_left)
        while (step_towards(mark))
            continue;
    return reached(mark);
}

void work_drain(const struct context *context)
{
    struct work *all = work_new(NULL, 0);
    EACH (stream, stream, STREAM)
        if (!context || stream->object.context == context)
            work_after(all, end_of(stream));
    wait_for_all(all->after, all->after_count);
    work_free(all);
}

static bool pieces_use(const struct piece *pieces, size_t count, cuda_address base, size_t size)
{
    for (const struct piece *piece = pieces; piece < pieces + count; piece++)
        if (overlap(piece->to, piece->bytes, base, size) ||
            (piece->from && overlap(piece->from, piece->bytes, base, size)))
            return true;
    return false;
}

static bool work_uses(const struct work *work, cuda_address base, size_t size)
{
    if (!work->module)
        return pieces_use(work->pieces, work->count, base, size);
    if (overlap(work->table, work->count * sizeof(struct piece), base, size))
        return true;
    struct piece *table = kernel_read_table(work);
    bool uses = pieces_use(table, work->count, base, size);
    free(table);
    return uses;
}

void work_must_not_use(cuda_address base, size_t size)
{
    struct work *work;
    EACH (stream, stream, STREAM)
        STAILQ_FOREACH (work, &stream->queue, link)
            if (work_uses(work, base, size))
                broken("a queued %s uses the %zu bytes at %#llx", work->module ? "kernel" : "copy",
                       size, base);
}

struct host_call {
    cuda_host_function *function;
    void *argument;
    struct mark turn, end;
};

/* Nobody need wait for a host function, so it brings on the work before it. */
static void *run_host_call(void *argument)
{
    struct host_call call = *(struct host_call *)argument;
    free(argument);
    caller = (struct caller){.call = "cuLaunchHostFunc", .as_test = 1, .in_host_function = true};
    LOCKED;
    work_wait(call.turn);
    if (reached(call.end))
        return NULL; /* a fault dropped it */
    pthread_mutex_unlock(&driver_lock);
    call.function(call.argument);
    pthread_mutex_lock(&driver_lock);
    if (!reached(call.end))
        end_first(stream_numbered(call.end.stream));
    return NULL;
}

int cuLaunchHostFunc(void *stream, cuda_host_function *function, void *argument)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *target;
    TRY(stream_for_work(stream, &target));
    struct host_call *call = zeroed(sizeof *call);
    struct work *work = work_new(NULL, 0);
    work->on_host = true;
    *call = (struct host_call){.function = function, .argument = argument};
    call->turn = work_queue(target, work_new(NULL, 0));
    call->end = work_queue(target, work);

    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, run_host_call, call))
        broken("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
    return CUDA_OK;
}
