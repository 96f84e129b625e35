/* Each knock is answered by a thread with a connection of its own, so that a run whose other end
 * has gone holds up no later one. */
#include "client/cli/bench/bench.h"

#include "client/cli/output.h"

#include <errno.h>
#include <stdlib.h>

#define LOOK_INTERVAL (50 * MILLISECOND)
/* Asking the daemon for knocks would disturb a run's figures, so during a run it is done rarely. */
#define BUSY_LOOK_SECONDS 2

struct answer {
    struct invocation call;
    char knock[TENSORD_NAME_MAX + 1];
};

/* Where the address begins in a knock, or NULL if the name is none. */
static const char *address_in(const char *name)
{
    const size_t id_end = strlen(BENCH_PREFIX) + BENCH_ID_SIZE;
    bool is_knock = strncmp(name, BENCH_PREFIX, strlen(BENCH_PREFIX)) == 0 &&
                    strlen(name) > id_end &&
                    strncmp(name + id_end, BENCH_KNOCK, strlen(BENCH_KNOCK)) == 0;
    return is_knock ? name + id_end + strlen(BENCH_KNOCK) : NULL;
}

static void *run_answer(void *argument)
{
    struct answer *answer = argument;
    const char *peer = answer->call.arguments[0];
    struct session session;
    struct error error;
    bool is_ready = session_init(&session, &answer->call, &error);
    session.idle_bytes = INT64_MAX; /* the run's memory goes back at its end, and not before */
    bool is_served =
        is_ready && session_connect(&session, &error) &&
        bench_answer(&session, answer->knock, peer ? peer : address_in(answer->knock), &error);
    if (!is_served && flag_is_set(&answer->call, &serve_flag))
        print_line(stderr, "tensorctl: a run failed: %s: %s", status_name(error.status),
                   error.message);
    session_close(&session);
    free(answer);
    return NULL;
}

bool bench_start_answer(const struct invocation *call, const char *knock, pthread_t *thread,
                        struct error *error)
{
    struct answer *answer = malloc(sizeof(*answer));
    if (!answer)
        return error_no_memory(error);
    answer->call = *call;
    snprintf(answer->knock, sizeof(answer->knock), "%s", knock);
    int code = pthread_create(thread, NULL, run_answer, answer);
    if (code != 0)
        free(answer);
    return code == 0 || error_set_errno(error, code, "cannot start the serving end");
}

struct door {
    struct session *session;
    json_t *answered; /* a set: a knock goes on waiting while its run is set up */
    pthread_t newest;
    bool is_busy;
};

static bool answer_new_knocks(struct door *door, const json_t *parked, struct error *error)
{
    struct tensord_daemon_info info;
    tensord_daemon_info(door->session->client, &info);
    const char *space = door->session->settings.space ? door->session->settings.space : info.user;
    json_t *earlier = door->answered;
    door->answered = json_object();
    bool is_fine = true;
    for (size_t i = 0; is_fine && i < json_array_size(parked); i++) {
        const json_t *request = json_array_get(parked, i);
        const char *name = member_text(request, "name");
        if (!address_in(name) || strcmp(member_text(request, "namespace"), space) != 0)
            continue;
        json_object_set_new(door->answered, name, json_true());
        if (json_object_get(earlier, name))
            continue;
        if (door->is_busy)
            pthread_detach(door->newest);
        is_fine = door->is_busy =
            bench_start_answer(door->session->call, name, &door->newest, error);
    }
    json_decref(earlier);
    return is_fine;
}

static void wait_to_look_again(struct door *door)
{
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += BUSY_LOOK_SECONDS;
    if (door->is_busy)
        door->is_busy = pthread_timedjoin_np(door->newest, NULL, &limit) == ETIMEDOUT;
    else
        nanosleep(&(struct timespec){.tv_nsec = LOOK_INTERVAL}, NULL);
}

bool bench_serve(struct session *session, struct error *error)
{
    struct door door = {.session = session};
    print_line(stderr, "tensorctl: serving `tensorctl bench` until interrupted");
    for (bool is_fine = true; is_fine; wait_to_look_again(&door)) {
        json_t *waits = session_query(session, "waits", NULL, NULL, error);
        is_fine = waits && answer_new_knocks(&door, json_object_get(waits, "parked"), error);
        json_decref(waits);
    }
    json_decref(door.answered);
    return false;
}
