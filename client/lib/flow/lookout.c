#include "client/lib/flow/lookout.h"

#include "client/lib/tensor/cache.h"
#include "common/tensor.h"

#define HOSTS_MAX 65536
#define PATIENCE SECOND
#define SILENCE_REMEMBERED (10 * SECOND)
#define RETRY_DELAY (200 * MILLISECOND)
#define FOLLOW_UP_TIME_LEAST SECOND
#define TROUBLES_NAMED 3

bool lookout_init(struct lookout *lookout, tensord_op *op, const char *const *hosts, size_t count,
                  bool is_endless, struct error *error)
{
    struct flow *flow = flow_of(op);
    if (!hosts || !count || count > HOSTS_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "give 1 to %d hosts", HOSTS_MAX);
    struct tensor_key key = {bytes_of_string(op->key.space), bytes_of_string(op->key.name), 0};
    if (!tensor_key_check(&key, false, error) ||
        !watch_require(op, "reading from a list of hosts", error))
        return false;
    if (!flow->deadline && !is_endless)
        flow->deadline = monotonic_now() + op->client->connection.default_timeout;
    *lookout = (struct lookout){
        .op = op,
        .hosts = arena_allocate(&flow->arena, count * sizeof(struct lookout_host)),
        .question = PB__WATCH__INIT,
        .waits_for_hosts = is_endless || op->flags & TENSORD_WAIT_FOR_PEER,
    };
    if (!lookout->hosts)
        return error_no_memory(error);
    for (; lookout->count < count; lookout->count++) {
        struct lookout_host *host = &lookout->hosts[lookout->count];
        const char *peer = hosts[lookout->count];
        *host = (struct lookout_host){.peer = peer && *peer ? peer : "local"};
        if (!flow_keep_text(op, &host->peer, error))
            return false;
    }
    return true;
}

void lookout_release(struct lookout *lookout)
{
    for (size_t i = 0; i < lookout->count; i++)
        tensord_error_free(lookout->hosts[i].trouble);
}

static bool is_down(const struct lookout_host *host)
{
    return host->state == HOST_DOWN || host->state == HOST_GIVEN_UP;
}

static void set_state(struct lookout_host *host, enum host_state state, const tensord_error *why)
{
    tensord_error_free(host->trouble);
    host->trouble = why ? api_error_copy(why) : NULL;
    host->state = state;
}

static void note_silence(const struct lookout *lookout, struct lookout_host *host)
{
    host->was_silent = true;
    if (!lookout->is_hurried)
        cache_keep_silence(lookout->op->client->cache, host->peer,
                           monotonic_now() + SILENCE_REMEMBERED);
}

void lookout_mark_down(struct lookout *lookout, size_t position, const tensord_error *why)
{
    struct lookout_host *host = &lookout->hosts[position];
    bool is_final = is_down(host) && host->watch && !lookout->waits_for_hosts;
    set_state(host, is_final ? HOST_GIVEN_UP : HOST_DOWN, why);
    host->watch = flow_drop(host->watch);
    host->ask_at = monotonic_now() + RETRY_DELAY;
}

static void start_afresh(struct lookout *lookout)
{
    int64_t now = monotonic_now();
    int64_t left = flow_time_left(lookout->op);
    lookout->is_running = true;
    lookout->is_hurried = left && left / 2 < PATIENCE;
    lookout->patience_end = now + (lookout->is_hurried ? left / 2 : PATIENCE);
    for (size_t i = 0; i < lookout->count; i++) {
        struct lookout_host *host = &lookout->hosts[i];
        host->was_silent = cache_recall_silence(lookout->op->client->cache, host->peer) > now;
        if (!is_down(host))
            set_state(host, HOST_UNHEARD, NULL);
    }
}

static bool take_news(struct lookout *lookout, size_t position, struct error *error)
{
    struct lookout_host *host = &lookout->hosts[position];
    const struct tensord_result *result = &host->watch->result;
    Pb__News *news = pb__news__unpack(NULL, result->user_data_size, result->user_data);
    if (!news)
        return error_set(error, STATUS_DATA_LOSS, "cannot read the news from %s", host->peer);
    /* A queue is asked only for its oldest items, so what it has besides does not matter. */
    bool is_partial = news->has_more && !(lookout->question.queue && news->n_items);
    set_state(host, is_partial ? HOST_UNHEARD : HOST_CURRENT, NULL);
    host->boot = host->watch->key.boot;
    host->cursor = lookout->question.queue ? 0 : news->cursor;
    host->watch = flow_drop(host->watch);
    if (host->was_silent)
        cache_keep_silence(lookout->op->client->cache, host->peer, 0);
    host->was_silent = false;
    if (is_partial)
        lookout->patience_end = MAX(lookout->patience_end, monotonic_now() + PATIENCE);
    return lookout->on_news(lookout->op, position, news, error);
}

bool lookout_listen(struct lookout *lookout)
{
    if (!lookout->is_running)
        start_afresh(lookout);
    bool is_impatient = monotonic_now() >= lookout->patience_end;
    for (size_t i = 0; i < lookout->count; i++) {
        struct lookout_host *host = &lookout->hosts[i];
        const tensord_op *watch = host->watch;
        struct error error;
        if (!watch || !op_has_ended(watch)) {
            if (watch && is_impatient && host->state == HOST_UNHEARD && !host->was_silent)
                note_silence(lookout, host);
        } else if (!watch->error) {
            if (!take_news(lookout, i, &error))
                return flow_fail(lookout->op, &error);
        } else if (tensord_error_status(watch->error) == TENSORD_UNAVAILABLE) {
            lookout_mark_down(lookout, i, watch->error);
        } else {
            set_state(host, HOST_REFUSING, watch->error);
            host->watch = flow_drop(host->watch);
        }
    }
    return true;
}

static bool is_overdue(const struct lookout *lookout)
{
    int64_t deadline = flow_of(lookout->op)->deadline;
    return deadline && monotonic_now() >= deadline;
}

bool lookout_expects_more(const struct lookout *lookout)
{
    for (size_t i = 0; i < lookout->count; i++)
        if (lookout->hosts[i].state == HOST_UNHEARD && !lookout->hosts[i].was_silent)
            return !is_overdue(lookout);
    return false;
}

static bool ask(struct lookout *lookout, struct lookout_host *host)
{
    Pb__Watch question = lookout->question;
    question.boot = host->boot;
    question.after = host->cursor;
    struct watch_options options = {
        .flags = (lookout->is_for_later_steps_too ? TENSORD_NEWEST : 0) |
                 (host->state == HOST_CURRENT ? 0 : TENSORD_NO_WAIT) |
                 (is_down(host) ? 0 : TENSORD_FAIL_FAST) |
                 (lookout->waits_for_hosts ? TENSORD_WAIT_FOR_PEER : 0),
        .question = &question,
    };
    const struct op_key *own = &lookout->op->key;
    struct op_key key = {host->peer, own->space, own->name, lookout->step, 0, 0};
    host->watch = flow_start(lookout->op, &watch_type, &options, &key);
    return host->watch;
}

void lookout_ask(struct lookout *lookout)
{
    tensord_op *op = lookout->op;
    int64_t now = monotonic_now();
    int64_t wake_at = flow_of(op)->deadline ? flow_of(op)->deadline : TENSORD_FOREVER;
    /* What the other hosts are about to tell may be enough, and then nobody need be kept waiting.
     */
    bool is_first_round = lookout_expects_more(lookout);
    if (is_first_round)
        wake_at = MIN(wake_at, lookout->patience_end);
    for (size_t i = 0; i < lookout->count; i++) {
        struct lookout_host *host = &lookout->hosts[i];
        if (host->watch || host->state == HOST_REFUSING ||
            (is_first_round && (host->state != HOST_UNHEARD || host->was_silent)))
            continue;
        if (is_down(host) && host->ask_at > now)
            wake_at = MIN(wake_at, host->ask_at);
        else if (!ask(lookout, host))
            return;
    }
    if (wake_at != TENSORD_FOREVER)
        op_set_timer(op, wake_at, flow_wake);
}

void lookout_stop(struct lookout *lookout)
{
    for (size_t i = 0; i < lookout->count; i++)
        lookout->hosts[i].watch = flow_drop(lookout->hosts[i].watch);
    lookout->is_running = false;
    op_clear_timer(lookout->op);
}

size_t lookout_count(const struct lookout *lookout, enum host_state state)
{
    size_t count = 0;
    for (size_t i = 0; i < lookout->count; i++)
        count += lookout->hosts[i].state == state;
    return count;
}

static const tensord_error *find_refusal(const struct lookout *lookout)
{
    for (size_t i = 0; i < lookout->count; i++)
        if (lookout->hosts[i].state == HOST_REFUSING)
            return lookout->hosts[i].trouble;
    return NULL;
}

tensord_status lookout_verdict(const struct lookout *lookout)
{
    uint64_t flags = lookout->op->flags;
    size_t given_up = lookout_count(lookout, HOST_GIVEN_UP);
    size_t down = lookout_count(lookout, HOST_DOWN) + given_up;
    bool is_last_look =
        is_overdue(lookout) || (flags & TENSORD_NO_WAIT && !lookout_count(lookout, HOST_UNHEARD));
    if (find_refusal(lookout))
        return tensord_error_status(find_refusal(lookout));
    if (given_up == lookout->count || (down && flags & TENSORD_FAIL_FAST) ||
        (down == lookout->count && is_last_look))
        return TENSORD_UNAVAILABLE;
    if (!is_last_look)
        return TENSORD_OK;
    return is_overdue(lookout) ? TENSORD_DEADLINE_EXCEEDED : TENSORD_NOT_FOUND;
}

void lookout_fail(const struct lookout *lookout, const struct error *why)
{
    if (find_refusal(lookout)) {
        flow_fail_with(lookout->op, api_error_copy(find_refusal(lookout)));
        return;
    }
    struct error error = *why;
    size_t named = 0;
    for (size_t i = 0; i < lookout->count && named < TROUBLES_NAMED; i++) {
        const struct lookout_host *host = &lookout->hosts[i];
        if (host->state == HOST_CURRENT)
            continue;
        struct error before = error;
        error_set(&error, why->status, "%s; %s: %s", before.message, host->peer,
                  host->trouble ? tensord_error_message(host->trouble) : "it has not answered");
        named++;
    }
    flow_fail(lookout->op, &error);
}

int64_t lookout_time_left(const struct lookout *lookout)
{
    int64_t left = flow_time_left(lookout->op);
    return left ? MAX(left, FOLLOW_UP_TIME_LEAST) : 0;
}
