/* `tensorctl doctor`: checks of this host, and of the path to a peer. Each step waits for something
 * that may never answer, appends its checks, and starts the next. One deadline covers them all. */
#include "common/checks.h"
#include "common/text.h"
#include "daemon/config/key_file.h"
#include "daemon/doctor/gpu_checks.h"
#include "daemon/doctor/rdma_checks.h"
#include "daemon/doctor/tcp_trial.h"
#include "daemon/peer/internal.h"
#include "daemon/workers.h"

#include <stdlib.h>

#define RELOAD_REMEDY "reload the daemon (SIGHUP, or `systemctl reload tensord`)"
#define KEY_REMEDY "copy one host's key file to the other, with mode 600, and reload that daemon"
#define REACH_REMEDY                                                                     \
    "check the address, that tensord runs there and listens on it (daemon.listen), and " \
    "that no firewall blocks the port"
#define RDMA_REMEDY                                                                               \
    "run `tensorctl doctor` on both hosts; then check that their ports share a network or "       \
    "partition, that the switches pass the MTU, and that UDP port 4791 is open for RoCE. Or set " \
    "transport = tcp"

/* It is apart from the doctor, which may end while the worker still reads. */
struct key_reading {
    struct job job;
    struct doctor *doctor; /* or NULL */
    char *path;
    char *original;
    bool is_read;
    bool is_stale;
    struct cluster_keys keys;
    struct error error;
};

struct doctor {
    struct peers *peers;
    struct route *route; /* NULL: only this host is checked */
    LIST_ENTRY(doctor) in_peers;
    peers_answer *done;
    void *argument;
    json_t *checks;
    int64_t timeout;
    struct event *end; /* the deadline, made active after the last step */

    /* At most one of these is under way. */
    struct survey_wait survey;
    struct gpu_check *gpu_check;
    struct key_reading *key_reading;
    struct probe *probe;
    struct tcp_trial *trial;
    struct dial *dial;
};

static void end_soon(struct doctor *doctor)
{
    event_active(doctor->end, EV_TIMEOUT, 0);
}

static void check_their_key(struct doctor *doctor, const struct hello *theirs)
{
    const struct tls *tls = doctor->peers->tls;
    struct key_name ours = tls_key_name(tls);
    if (strcmp(theirs->key.text, ours.text) == 0)
        checks_add(doctor->checks, "peer key", NULL, "%s has the same cluster key, %s",
                   theirs->name, ours.text);
    else if (!theirs->key.text[0])
        checks_add(doctor->checks, "peer key", NULL,
                   "%s accepts this daemon's key, %s; its release does not say which it dials with",
                   theirs->name, ours.text);
    else if (tls_accepts(tls, theirs->key))
        checks_add(doctor->checks, "peer key", NULL,
                   "%s dials with key %s and this daemon with %s, and each accepts the other's",
                   theirs->name, theirs->key.text, ours.text);
    else
        checks_add(doctor->checks, "peer key", KEY_REMEDY,
                   "%s dials with key %s, which this daemon does not accept", theirs->name,
                   theirs->key.text);
}

static void on_dial_failed(void *owner, const struct error *error, enum give_up who)
{
    (void)who;
    struct doctor *doctor = owner;
    doctor->dial = NULL;
    checks_add(doctor->checks, "peer key",
               error->status == STATUS_UNAUTHENTICATED ? KEY_REMEDY : REACH_REMEDY,
               "the link to %s is up, but a new one would fail: %s", doctor->route->text,
               error->message);
    end_soon(doctor);
}

static void on_dial_answered(void *owner, struct control_connection *connection,
                             const Pb__Control *answer)
{
    struct doctor *doctor = owner;
    doctor->dial = NULL;
    struct hello theirs;
    struct error error;
    bool is_hello = hello_from_answer(answer, &theirs, &error);
    connection_say_goodbye(connection, PB__GOODBYE__REASON__DUPLICATE, NULL);
    connection_free(connection);
    if (!is_hello) {
        on_dial_failed(doctor, &error, GIVE_UP_ALL);
        return;
    }
    check_their_key(doctor, &theirs);
    end_soon(doctor);
}

/* A link that is up says nothing about keys that were changed after it was made. */
static void dial_afresh(struct doctor *doctor)
{
    static const struct dial_events events = {on_dial_answered, on_dial_failed};
    struct peers *peers = doctor->peers;
    struct hello ours = peers_hello(peers);
    Pb__Hello hello = hello_to_message(&ours);
    struct error error;
    doctor->dial = dial_start(peers->context, peers->tls, &doctor->route->address,
                              &CONTROL_OF(HELLO, hello, &hello), &events, doctor, &error);
    if (!doctor->dial)
        on_dial_failed(doctor, &error, GIVE_UP_ALL);
}

static void check_transport(struct doctor *doctor, struct link *link)
{
    if (link->terms.uses_rdma) {
        check_rdma_paths(link->channel, doctor->checks);
        checks_add(doctor->checks, "RDMA write", NULL, "a write to %s and one back both arrived",
                   link->peer->hello.name);
        if (link->peer->fallback_reason)
            checks_add(doctor->checks, "registration",
                       "raise the daemon's locked-memory limit on the host that lacks it", "%s",
                       link->peer->fallback_reason);
    } else if (link->terms.fallback_reason[0] && rdma_is_expected(doctor->peers->rdma)) {
        checks_add(doctor->checks, "RDMA write", RDMA_REMEDY, "the link fell back to TCP: %s",
                   link->terms.fallback_reason);
    }
}

static void explain_failure(const struct route *route, const struct error *failure, json_t *checks)
{
    const char *name = "reachability";
    const char *remedy = REACH_REMEDY;
    if (failure->status == STATUS_UNAUTHENTICATED) {
        name = "peer key";
        remedy = KEY_REMEDY;
    } else if (failure->status == STATUS_RESOURCE_EXHAUSTED) {
        remedy = "raise the limit that is named, and reload that daemon";
    } else if (route->peer && !route->error && route->peer->is_rdma_to_blame) {
        checks_add(checks, name, NULL, "%s answered over TCP, and accepts this daemon's key",
                   route->peer->hello.name);
        name = "RDMA write";
        remedy = RDMA_REMEDY;
    } else if (failure->status == STATUS_FAILED_PRECONDITION) {
        remedy = "install the same version of tensord on both hosts";
    }
    checks_add(checks, name, remedy, "%s", failure->message);
}

static void on_trial_done(void *owner)
{
    struct doctor *doctor = owner;
    doctor->trial = NULL;
    dial_afresh(doctor);
}

/* One at a time, so that doctors cannot fill a link. */
static bool start_trial(struct doctor *doctor)
{
    const struct link *link = working_link(doctor->route->peer);
    const struct doctor *other;
    LIST_FOREACH (other, &doctor->peers->doctors, in_peers)
        if (other->trial)
            return false;
    if (link && !link->terms.uses_rdma)
        doctor->trial = tcp_trial_start(doctor->route, doctor->checks, on_trial_done, doctor);
    return doctor->trial;
}

static void on_probed(void *owner, struct route *route, const struct error *failure,
                      int64_t round_trip)
{
    struct doctor *doctor = owner;
    doctor->probe = NULL;
    if (failure) {
        explain_failure(route, failure, doctor->checks);
        end_soon(doctor);
        return;
    }
    struct peer *peer = route->peer;
    checks_add(doctor->checks, "reachability", NULL, "%s answered over %s in %s", peer->hello.name,
               peer->last_transport, text_of_duration(round_trip).text);
    if (working_link(peer))
        check_transport(doctor, peer->link);
    if (peer == doctor->peers->local)
        end_soon(doctor);
    else if (!start_trial(doctor))
        dial_afresh(doctor);
}

static void check_settings(const struct context *context, json_t *checks)
{
    const struct settings *settings = context->settings;
    size_t before = json_array_size(checks);
    if (context->counters.last_reload_failed)
        checks_add(checks, "settings", "mend what the log names, and " RELOAD_REMEDY,
                   "the last reload failed, so older settings are in force");
    for (size_t i = 0; i < settings->ignored.count; i++)
        checks_add(checks, "settings", "do that or remove the setting, and " RELOAD_REMEDY, "%s",
                   settings->ignored.items[i]);
    for (size_t i = 0; i < settings->awaiting_restart.count; i++)
        checks_add(checks, "settings", "restart the daemon, or undo the change and reload", "%s",
                   settings->awaiting_restart.items[i]);
    if (json_array_size(checks) == before)
        checks_add(checks, "settings", NULL, "those that were last read are in force");
}

static bool has_distant_peer(const struct peers *peers, const struct route *route)
{
    const struct settings *settings = settings_of(peers);
    for (size_t i = 0; i < settings->peer_count; i++) {
        struct address address;
        struct error ignored;
        if (address_parse(bytes_of_string(settings->peers[i].address), 0, &address, &ignored) &&
            !address_is_loopback(&address))
            return true;
    }
    return route && route != peers->local_route && route->peer != peers->local &&
           !address_is_loopback(&route->address);
}

static void check_listening(const struct peers *peers, const struct route *route, json_t *checks)
{
    struct address_text bound = address_format(&peers->bound);
    bool must_be_reachable = has_distant_peer(peers, route);
    if (must_be_reachable && address_is_loopback(&peers->bound))
        checks_add(checks, "listen",
                   "set daemon.listen to an address that the other hosts can reach",
                   "listens only on %s, so no other host can dial this one", bound.text);
    else if (must_be_reachable && address_is_loopback(&peers->advertised))
        checks_add(checks, "listen",
                   "set daemon.advertise to an address that the other hosts can reach",
                   "advertises %s, so its references work on no other host", peers->address.text);
    else
        checks_add(checks, "listen", NULL, "listens on %s, and advertises %s", bound.text,
                   peers->address.text);
}

static void check_the_rest(struct doctor *doctor)
{
    check_settings(doctor->peers->context, doctor->checks);
    check_listening(doctor->peers, doctor->route, doctor->checks);
    struct error error;
    if (!doctor->route)
        end_soon(doctor);
    else if (!(doctor->probe = probe_start(doctor->route, DURATION_MAX, on_probed, doctor, &error)))
        on_probed(doctor, doctor->route, &error, 0);
}

static void check_own_key(const struct tls *tls, const struct key_reading *reading, json_t *checks)
{
    const char *shown = reading->original ? reading->original : reading->path;
    if (!reading->is_read)
        checks_add(checks, "key",
                   "put the cluster's key file back, with mode 600: the daemon will not start or "
                   "reload without it",
                   "%s", reading->error.message);
    else if (reading->is_stale || !tls_has_keys(tls, &reading->keys))
        checks_add(checks, "key",
                   reading->original ? "run `systemctl reload tensord`" : RELOAD_REMEDY,
                   "%s has changed since the daemon read it", shown);
    else
        checks_add(checks, "key", NULL, "dials with key %s, of %zu in %s", tls_key_name(tls).text,
                   reading->keys.count, shown);
}

static void read_key(struct job *job)
{
    struct key_reading *reading = CONTAINER_OF(job, struct key_reading, job);
    const char *original = reading->original;
    reading->is_read = key_file_read(reading->path, original, &reading->keys, &reading->error);
    reading->is_stale = original && key_file_is_stale(reading->path, original);
}

static void key_reading_free(struct key_reading *reading)
{
    free(reading->path);
    free(reading->original);
    explicit_bzero(reading, sizeof(*reading));
    free(reading);
}

static void on_key_read(struct job *job)
{
    struct key_reading *reading = CONTAINER_OF(job, struct key_reading, job);
    struct doctor *doctor = reading->doctor;
    if (doctor) {
        doctor->key_reading = NULL;
        check_own_key(doctor->peers->tls, reading, doctor->checks);
        check_the_rest(doctor);
    }
    key_reading_free(reading);
}

static struct key_reading *key_reading_new(const struct settings *settings)
{
    struct key_reading *reading = calloc(1, sizeof(*reading));
    if (!reading)
        return NULL;
    reading->job = (struct job){.run = read_key, .finish = on_key_read};
    reading->path = strdup(settings->key_file);
    reading->original = settings->key_original ? strdup(settings->key_original) : NULL;
    if (reading->path && (reading->original || !settings->key_original))
        return reading;
    key_reading_free(reading);
    return NULL;
}

static void on_gpus_checked(void *owner)
{
    struct doctor *doctor = owner;
    struct peers *peers = doctor->peers;
    doctor->gpu_check = NULL;
    if (peers->key_has_no_file || !settings_of(peers)->key_file) {
        checks_add(doctor->checks, "key", NULL,
                   "it has no key file, so no other daemon can link to it");
        check_the_rest(doctor);
    } else if ((doctor->key_reading = key_reading_new(settings_of(peers)))) {
        doctor->key_reading->doctor = doctor;
        workers_submit(peers->context->workers, QUEUE_HOST, &doctor->key_reading->job);
    } else {
        checks_add(doctor->checks, "key", "try again", "there was no memory to check it");
        check_the_rest(doctor);
    }
}

static void on_surveyed(struct survey_wait *wait)
{
    struct doctor *doctor = CONTAINER_OF(wait, struct doctor, survey);
    struct rdma *rdma = doctor->peers->rdma;
    check_rdma_devices(rdma, doctor->checks);
    if ((doctor->gpu_check = gpu_check_start(rdma, doctor->checks, on_gpus_checked, doctor)))
        return;
    checks_add(doctor->checks, "gpu", "try again", "there was no memory to look for GPUs");
    on_gpus_checked(doctor);
}

static void give_up_step(struct doctor *doctor)
{
    struct short_text limit = text_of_duration(doctor->timeout);
    if (doctor->survey.rdma || doctor->gpu_check)
        checks_add(doctor->checks, "device", "read the kernel's log for the adapter's faults",
                   "the RDMA devices did not answer within %s", limit.text);
    if (doctor->key_reading) {
        checks_add(doctor->checks, "key", "check the file system that holds it",
                   "%s could not be read within %s", doctor->key_reading->path, limit.text);
        doctor->key_reading->doctor = NULL;
    }
    if (doctor->probe) {
        struct error error;
        error_set(&error, STATUS_DEADLINE_EXCEEDED, "%s did not answer within %s",
                  doctor->route->text, limit.text);
        explain_failure(doctor->route, &error, doctor->checks);
    }
    if (doctor->trial)
        checks_add(doctor->checks, "speed", "try a longer --timeout",
                   "the link to %s was not measured within %s", doctor->route->text, limit.text);
    if (doctor->dial)
        checks_add(doctor->checks, "peer key", REACH_REMEDY,
                   "%s did not answer a new connection within %s", doctor->route->text, limit.text);
    survey_wait_cancel(&doctor->survey);
    gpu_check_cancel(doctor->gpu_check);
    probe_cancel(doctor->probe);
    tcp_trial_cancel(doctor->trial);
    dial_cancel(doctor->dial);
}

static void finish(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct doctor *doctor = argument;
    struct peers *peers = doctor->peers;
    give_up_step(doctor);
    LIST_REMOVE(doctor, in_peers);
    peers->doctor_count--;
    if (doctor->route)
        doctor->route->probe_count--;
    event_free(doctor->end);
    struct error error;
    json_t *answer = peers->is_stopping ? NULL : json_pack("{sO}", "checks", doctor->checks);
    if (peers->is_stopping)
        error_stopping(&error);
    else
        error_no_memory(&error);
    doctor->done(doctor->argument, answer, answer ? NULL : &error);
    json_decref(doctor->checks);
    free(doctor);
}

bool peers_doctor(struct peers *peers, struct bytes peer, int64_t timeout, peers_answer *done,
                  void *argument, struct error *error)
{
    if (peers->is_stopping)
        return error_stopping(error);
    if (peers->doctor_count == PROBES_MAX)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "%d checks are under way already",
                         PROBES_MAX);
    struct route *route = peer.size ? route_use(peers, peer, error) : NULL;
    if (peer.size && !route)
        return false;
    struct doctor *doctor = calloc(1, sizeof(*doctor));
    if (!doctor || !(doctor->checks = json_array()) ||
        !(doctor->end = evtimer_new(peers->context->base, finish, doctor))) {
        json_decref(doctor ? doctor->checks : NULL);
        free(doctor);
        return error_no_memory(error);
    }
    doctor->peers = peers;
    doctor->route = route;
    doctor->done = done;
    doctor->argument = argument;
    doctor->timeout = timeout;
    doctor->survey.done = on_surveyed;
    LIST_INSERT_HEAD(&peers->doctors, doctor, in_peers);
    peers->doctor_count++;
    if (route)
        route->probe_count++;
    start_timer(doctor->end, timeout);
    if (!rdma_await_survey(peers->rdma, &doctor->survey, true))
        on_surveyed(&doctor->survey);
    return true;
}

void doctors_stop(struct peers *peers)
{
    struct doctor *doctor;
    struct doctor *next;
    LIST_FOREACH_SAFE (doctor, &peers->doctors, in_peers, next)
        finish(-1, EV_TIMEOUT, doctor);
}
