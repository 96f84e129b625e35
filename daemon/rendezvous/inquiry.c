#include "daemon/rendezvous/inquiry.h"

#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/rendezvous/access.h"
#include "proto/insight.pb-c.h"

#include <inttypes.h>
#include <stdlib.h>

#define HINT_AFTER (10 * SECOND)
#define LAST_INQUIRY_LEAD SECOND /* before the deadline; or a quarter of a shorter timeout */
#define TIMEOUT_WORTH_INQUIRY (400 * MILLISECOND)
#define SILENT_AFTER (2 * SECOND)
#define AWAITED_FOR (1500 * MILLISECOND) /* a blocked client says so every half second */

/* These bound what a million stuck receives, or a host of many clients, can cost. */
#define INQUIRIES_PER_SECOND 32 /* for each user */
#define CALLERS_SEARCHED 64
#define CHAIN_MAX 64
#define LINK_TEXT_MAX 400

void rendezvous_awaiting(struct rendezvous *rv, struct caller *caller, uint64_t tag)
{
    caller->awaited_tag = tag;
    caller->awaited_at = now(rv);
}

struct receive *caller_awaited_receive(struct rendezvous *rv, struct caller *caller)
{
    return caller->awaited_at && now(rv) - caller->awaited_at < AWAITED_FOR
               ? receive_in_caller(ordered_find(&caller->receives, 0, caller->awaited_tag))
               : NULL;
}

static struct caller *caller_in_account(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct caller, in_account);
}

/* A process may have several connections. */
static struct caller *only_process(struct account *account)
{
    struct caller *only = NULL;
    struct ordered_node *node = ordered_first(&account->callers);
    for (int seen = 0; node; seen++, node = ordered_next(node)) {
        struct caller *caller = caller_in_account(node);
        if (seen == CALLERS_SEARCHED ||
            (caller->has_transferred && only && only->pid != caller->pid))
            return NULL;
        if (caller->has_transferred && (!only || caller->awaited_at > only->awaited_at))
            only = caller;
    }
    return only;
}

struct caller *serve_suspect(const struct serve *serve)
{
    if (serve->state != SERVE_PARKED)
        return NULL;
    struct rule_search search = {.kinds = RULES(RULE_PROMISE), .or_later = serve->options.newest};
    const struct rule *promise = rule_find(serve->rv, serve->name, serve->step, search);
    if (promise)
        return promise->site.caller->account == serve->account ? promise->site.caller : NULL;
    struct caller *last =
        caller_in_account(ordered_find(&serve->account->callers, 0, serve->name->last_publisher));
    if (last || serve->name->last_publisher)
        return last;
    /* A process that waits for a key on its own host does not owe it to itself. */
    struct caller *only = only_process(serve->account);
    const struct receive *own =
        peer_is_self(serve->peer) ? receive_find(serve->peer, serve_id(serve)) : NULL;
    return only && own && own->site.caller->pid == only->pid ? NULL : only;
}

bool peer_is_silent(const struct rv_peer *peer)
{
    return peer->inquired_at && now(peer->rv) - peer->inquired_at >= SILENT_AFTER;
}

static bool can_inquire(const struct receive *receive)
{
    return receive && receive->state == RECEIVE_ASKED && !receive_is_behind(receive) &&
           !receive->attempt.is_matched && !receive->attempt.has_content &&
           peer_has_insight(receive->peer);
}

static void describe_wait(const struct receive *receive, struct error *text)
{
    struct rendezvous *rv = receive->rv;
    const struct caller *caller = receive->site.caller;
    char *line = rv->io->line(&receive->site);
    error_set(text, STATUS_OK,
              "%s (pid %" PRIu32 ") on %s waits for \"%.*s\" step %" PRId64 " from %s%s%s",
              caller->process, caller->pid, rv->settings->name, BYTES_FORMAT(receive->key.name),
              receive->key.step, receive->peer->name, line ? ", at " : "", line ? line : "");
    free(line);
}

/* With `before` NULL it only asks for a hint. */
static void send_inquiry(struct receive *receive, const Pb__WaitChain *before, bool wants_hint)
{
    struct rv_peer *peer = receive->peer;
    struct wire_message message = {.type = WIRE_INQUIRY,
                                   .number = receive->id,
                                   .wants_answer = wants_hint,
                                   .groups = bytes_of_string(receive->site.caller->groups)};
    uint8_t *packed = NULL;
    if (before) {
        struct error text;
        uint8_t room[LINK_TEXT_MAX];
        describe_wait(receive, &text);
        Pb__WaitChain__Link own = PB__WAIT_CHAIN__LINK__INIT;
        own.boot = receive->rv->boot;
        own.client = receive->site.caller->number;
        own.receive = receive->id;
        own.text = bytes_to_proto(text_shorten(bytes_of_string(text.message), sizeof(room), room));
        Pb__WaitChain__Link *links[CHAIN_MAX];
        Pb__WaitChain chain = PB__WAIT_CHAIN__INIT;
        for (chain.links = links; chain.n_links < before->n_links; chain.n_links++)
            links[chain.n_links] = before->links[chain.n_links];
        links[chain.n_links++] = &own;
        if ((packed = malloc(pb__wait_chain__get_packed_size(&chain))))
            message.chain = (struct bytes){packed, pb__wait_chain__pack(&chain, packed)};
    }
    if (wants_hint && !peer->inquired_at)
        peer->inquired_at = now(receive->rv);
    peer_send(peer, &message, false);
    free(packed);
}

static bool take_allowance(struct account *account, int64_t time)
{
    if (time - account->inquiries_since >= SECOND) {
        account->inquiries_since = time;
        account->inquiries = 0;
    }
    return account->inquiries++ < INQUIRIES_PER_SECOND;
}

static void give_hint(struct receive *receive, struct bytes account)
{
    struct rendezvous *rv = receive->rv;
    const struct caller *caller = receive->site.caller;
    const char *peer = receive->peer ? receive->peer->name : receive->route->name;
    char *line = rv->io->line(&receive->site);
    struct error findings;
    struct error text;
    inquiry_own_findings(receive, &findings);
    error_set(&text, STATUS_OK,
              "%s (pid %" PRIu32 ") has waited %s for \"%.*s\" step %" PRId64
              " from %s%s%s: %.*s%s",
              caller->process, caller->pid, text_of_duration(now(rv) - receive->since).text,
              BYTES_FORMAT(receive->key.name), receive->key.step, peer, line ? ", at " : "",
              line ? line : "", BYTES_FORMAT(account), findings.message);
    free(line);
    receive->has_hinted = true;
    rv->io->hint(receive->site.caller, receive_tag(receive), text.message);
}

/* Without a sender to ask, or with a silent one. */
static void hint_alone(struct receive *receive)
{
    const struct cause *trouble = receive->state == RECEIVE_UNSENT && !receive->attempt.has_asked
                                      ? receive->route->trouble
                                      : NULL;
    if (!receive->attempt.has_content)
        give_hint(receive, bytes_of_string(trouble ? trouble->message : receive_phase(receive)));
}

static void on_timer(struct rendezvous *rv, struct timer *timer)
{
    struct receive *receive = CONTAINER_OF(timer, struct receive, timer);
    struct caller *caller = receive->site.caller;
    int64_t time = now(rv);
    receive_catch_up(receive);
    bool is_hint_due = !receive->has_hinted && time - receive->since >= HINT_AFTER;
    bool is_blocking = caller_awaited_receive(rv, caller) == receive;
    if (is_hint_due && !is_blocking && !receive->has_inquired &&
        !take_allowance(caller->account, time)) {
        receive->has_hinted = true;
    } else if (is_hint_due && (receive->has_inquired || !can_inquire(receive))) {
        hint_alone(receive);
        receive->has_hinted = true;
    } else if ((is_hint_due || is_blocking) && can_inquire(receive)) {
        bytes_free(&receive->deadlock);
        receive->has_inquired |= is_hint_due;
        send_inquiry(receive, is_blocking ? &(Pb__WaitChain)PB__WAIT_CHAIN__INIT : NULL,
                     is_hint_due);
    }
    receive_set_deadline(receive, receive->deadline);
}

void receive_set_deadline(struct receive *receive, int64_t deadline)
{
    struct rendezvous *rv = receive->rv;
    int64_t timeout = deadline - receive->since;
    int64_t time = receive->deadline ? now(rv) : receive->since;
    int64_t next = deadline - MIN(timeout / 4, LAST_INQUIRY_LEAD);
    if (next <= time)
        next = deadline;
    if (!receive->has_hinted)
        next = MIN(next, receive->has_inquired ? time + SILENT_AFTER : receive->since + HINT_AFTER);
    if (receive->is_patient || timeout < TIMEOUT_WORTH_INQUIRY)
        next = deadline;
    receive->deadline = deadline;
    timer_set(rv, &receive->timer, next, next == deadline ? receive_on_deadline : on_timer);
}

static void note_deadlock(struct receive *receive, const Pb__WaitChain *chain)
{
    struct error text = {0};
    for (size_t i = 0; i < chain->n_links; i++)
        error_set(&text, STATUS_OK, "%s%s%.*s", text.message, i ? "; " : "",
                  BYTES_FORMAT(utf8_cut(bytes_from_proto(chain->links[i]->text), LINK_TEXT_MAX)));
    bytes_free(&receive->deadlock);
    receive->deadlock = bytes_copy(bytes_of_string(text.message));
}

static void follow(const struct serve *serve, const Pb__WaitChain *chain)
{
    struct rendezvous *rv = serve->rv;
    struct caller *suspect = serve_suspect(serve);
    struct receive *awaited = suspect ? caller_awaited_receive(rv, suspect) : NULL;
    if (!awaited || awaited->state != RECEIVE_ASKED)
        return;
    for (size_t i = 0; i < chain->n_links; i++) {
        const Pb__WaitChain__Link *link = chain->links[i];
        if (link->boot != rv->boot || link->client != suspect->number)
            continue;
        if (i == 0 && link->receive == awaited->id)
            note_deadlock(awaited, chain);
        return;
    }
    if (chain->n_links < CHAIN_MAX && can_inquire(awaited))
        send_inquiry(awaited, chain, false);
}

void inquiry_on_message(struct rv_peer *peer, const struct wire_message *message)
{
    struct serve *serve = serve_find(peer, message->number);
    if (serve && serve->state == SERVE_SETTLED)
        serve = NULL;
    struct diagnosis diagnosis = {0};
    if (serve && message->wants_answer)
        serve_explain(serve, message->groups, &diagnosis);
    if (message->wants_answer)
        peer_send(peer,
                  &(struct wire_message){.type = WIRE_HINT,
                                         .number = message->number,
                                         .text = bytes_of_string(diagnosis.account.message)},
                  false);
    struct arena arena;
    arena_init(&arena, CHAIN_MAX * KIB);
    const Pb__WaitChain *chain =
        serve && message->chain.size
            ? pb__wait_chain__unpack(&arena.allocator, message->chain.size, message->chain.data)
            : NULL;
    if (chain && chain->n_links)
        follow(serve, chain);
    arena_release(&arena);
}

void inquiry_on_hint(struct rv_peer *peer, const struct wire_message *message)
{
    struct receive *receive = receive_find(peer, message->number);
    if (can_inquire(receive) && receive->has_inquired && !receive->has_hinted && message->text.size)
        give_hint(receive, utf8_cut(message->text, ERROR_MESSAGE_SIZE));
}

static bool is_on_own_host(const struct receive *receive)
{
    struct rendezvous *rv = receive->rv;
    const struct caller *caller = receive->site.caller;
    struct tensor_key key = receive->key;
    struct name *name = receive->peer && peer_is_self(receive->peer) ? NULL : name_find(rv, &key);
    struct error denial;
    return name &&
           (receive->options.newest ? ordered_at_or_after(&name->publications, key.step, 0) != NULL
                                    : publication_find(name, key.step) != NULL) &&
           key_admit(rv->settings, &key, false, caller->account->name,
                     bytes_of_string(caller->groups), &denial);
}

void inquiry_own_findings(const struct receive *receive, struct error *findings)
{
    bool is_unfound = !receive->attempt.is_matched && !receive->attempt.has_content;
    error_set(findings, STATUS_OK, "%s%s%.*s",
              is_unfound && is_on_own_host(receive)
                  ? "; the key is published on the reader's own host, whose peer name is \"local\""
                  : "",
              is_unfound && receive->deadlock.size ? "; this is a deadlock: " : "",
              is_unfound ? (int)receive->deadlock.size : 0,
              receive->deadlock.size ? (const char *)receive->deadlock.data : "");
}
