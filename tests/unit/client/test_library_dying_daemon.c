/* A dying daemon's socket can end before its adapter has stopped. A real one does that too quickly
 * to test, so this one greets its client, hangs up at the first query, and then only lives on. */
#include "proto/local.pb-c.h"
#include "tests/unit/client/running_daemon.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static void send_event(int socket, Pb__Event event, int fd)
{
    uint8_t frame[128] = {0};
    frame[0] = (uint8_t)pb__event__pack(&event, frame + 4);
    union {
        struct cmsghdr header;
        uint8_t space[CMSG_SPACE(sizeof(int))];
    } control = {.space = {0}};
    control.header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
    sendmsg(socket,
            &(struct msghdr){.msg_iov = &(struct iovec){frame, 4U + frame[0]},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = fd < 0 ? 0 : sizeof(control)},
            0);
}

static void serve(int socket, const char *farewell)
{
    Pb__Welcome welcome = PB__WELCOME__INIT;
    welcome.version = 1;
    welcome.has_pidfd = true;
    Pb__Done done = PB__DONE__INIT;
    Pb__Event event = PB__EVENT__INIT;
    event.kind_case = PB__EVENT__KIND_WELCOME;
    event.welcome = &welcome;
    send_event(socket, event, (int)syscall(SYS_pidfd_open, getpid(), 0));
    event.kind_case = PB__EVENT__KIND_DONE;
    event.done = &done;

    uint32_t size;
    static uint8_t frame[4096];
    while (recv(socket, &size, 4, MSG_WAITALL) == 4 && size <= sizeof(frame) &&
           recv(socket, frame, size, MSG_WAITALL) > 0) {
        const Pb__Request *request = pb__request__unpack(NULL, size, frame);
        event.id = request->id;
        if (request->operation_case == PB__REQUEST__OPERATION_QUERY)
            break;
        if (request->operation_case != PB__REQUEST__OPERATION_RECEIVE)
            send_event(socket, event, -1);
    }
    event.id = 0;
    done.code = TENSORD_RESOURCE_EXHAUSTED;
    done.message = (ProtobufCBinaryData){bytes_of_string(farewell).size, (uint8_t *)farewell};
    if (farewell)
        send_event(socket, event, -1);
    close(socket);
}

static tensord_block *block;
static tensord_op *lent;
static tensord_op *in_place;
static tensord_op *staged;

static void start_and_lose_socket(const char *farewell)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(home.socket, sizeof(home.socket), "%s/socket",
             mkdtemp(strcpy(home.folder, "/tmp/tensord-test-XXXXXX")));
    strcpy(address.sun_path, home.socket);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    ck_assert(bind(listener, (struct sockaddr *)&address, sizeof(address)) == 0 &&
              listen(listener, 1) == 0);
    home.pid = fork();
    if (home.pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        int socket = accept(listener, NULL, NULL);
        close(listener);
        serve(socket, farewell);
        for (;;)
            pause();
    }
    close(listener);

    static uint8_t ordinary[8];
    writer = reader = daemon_connect(&home);
    block = pattern_block(writer, 16, 0);
    uint8_t *data = tensord_block_data(block);
    assert_ok(PUBLISH(&lent, .name = "a", .flags = TENSORD_LEND, BYTES(data, 8)));
    assert_ok(RECEIVE(&in_place, .name = "b", .flags = TENSORD_ASYNC, BYTES(data + 8, 8)));
    assert_ok(RECEIVE(&staged, .name = "c", .flags = TENSORD_ASYNC, BYTES(ordinary, 8)));
    assert_fails(tensord_query(reader, TENSORD_OPTIONS(query, .topic = "status"), NULL, &failure),
                 UNAVAILABLE, farewell ? farewell : "stopped");
    assert_fails(outcome(staged), UNAVAILABLE, "");
    tensord_op_free(staged);
}

static void clean_up(void)
{
    tensord_op_free(lent);
    tensord_op_free(in_place);
    tensord_block_free(block);
    tensord_close(writer);
    daemon_remove(&home);
}

START_TEST(shared_memory_is_held_until_the_process_has_ended)
{
    start_and_lose_socket(NULL);
    ck_assert_int_eq(tensord_wait(in_place, 20 * MILLISECOND), TENSORD_TIMED_OUT);
    ck_assert_int_eq(tensord_op_release(lent), TENSORD_NOT_RELEASED);
    ck_assert_msg(memory_of(reader).used_bytes == 16 + 8, "the stage is not reused yet");
    daemon_end(&home, SIGKILL);
    assert_fails(outcome(in_place), UNAVAILABLE, "stopped");
    ck_assert_int_eq(wait_for_release(lent), TENSORD_RELEASE_STOPPED);
    ck_assert_uint_eq(memory_of(reader).used_bytes, 16);
    clean_up();
}

START_TEST(a_client_that_is_turned_out_never_reuses_what_it_published)
{
    start_and_lose_socket("too slow");
    assert_fails(outcome(in_place), UNAVAILABLE, "too slow");
    ck_assert_int_eq(wait_for_release(lent), TENSORD_RELEASE_UNKNOWN);
    tensord_block_free(block);
    block = pattern_block(writer, 16, 0);
    ck_assert_uint_eq(memory_of(writer).regions_made, 2);
    daemon_end(&home, SIGKILL);
    clean_up();
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, shared_memory_is_held_until_the_process_has_ended);
    tcase_add_test(tests, a_client_that_is_turned_out_never_reuses_what_it_published);
}
