#include "daemon/doctor/tcp_checks.h"

#include "common/checks.h"
#include "common/text.h"

#include <openssl/evp.h>
#include <stdlib.h>

#define CIPHER_TRIAL (8 * MIB)
#define RECORD_SIZE (16 * KIB)

static int64_t thread_time(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static double time_cipher(void)
{
    uint8_t record[RECORD_SIZE] = {0};
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    bool works = cipher && EVP_EncryptInit(cipher, EVP_aes_128_gcm(), record, record);
    int64_t start = thread_time();
    for (uint64_t done = 0; works && done < CIPHER_TRIAL; done += RECORD_SIZE)
        works = EVP_EncryptUpdate(cipher, record, &(int){0}, record, RECORD_SIZE);
    int64_t elapsed = thread_time() - start;
    EVP_CIPHER_CTX_free(cipher);
    return works && elapsed ? (double)CIPHER_TRIAL * SECOND / (double)elapsed : 0;
}

/* The last of the sysctl's three numbers. */
static uint64_t largest_buffer(const char *path)
{
    char line[128];
    FILE *file = fopen(path, "re");
    const char *last = file && fgets(line, sizeof(line), file) ? strrchr(line, '\t') : NULL;
    if (file)
        fclose(file);
    return last ? strtoull(last, NULL, 10) : 0;
}

void tcp_facts_of_host(struct tcp_facts *facts)
{
    facts->cipher_rate = time_cipher();
    facts->send_buffer = largest_buffer("/proc/sys/net/ipv4/tcp_wmem");
    facts->receive_buffer = largest_buffer("/proc/sys/net/ipv4/tcp_rmem");
}

static double gigabits(double rate)
{
    return rate * 8 / 1e9;
}

static void check_encryption(const struct tcp_facts *facts, json_t *checks)
{
    if (!facts->is_encrypted)
        checks_add(checks, "encryption", NULL, "off: tensors cross to %s in the clear",
                   facts->peer);
    else if (facts->cipher_rate > 0)
        checks_add(checks, "encryption", NULL,
                   "costs %.2f s of CPU for each GB at each end, and holds %u lanes under %.0f "
                   "Gb/s; on a trusted network, set tcp.encrypt = no on both hosts",
                   1e9 / facts->cipher_rate, facts->lanes,
                   gigabits(facts->cipher_rate * facts->lanes));
}

/* No more than one window crosses in each round trip. */
static void check_window(const struct tcp_facts *facts, json_t *checks)
{
    /* The kernel keeps up to half of a receive buffer for its own books. */
    const struct {
        const char *name;
        uint64_t setting;
        uint64_t window;
    } limits[] = {
        {"limits.arriving", facts->arriving, facts->arriving / 2},
        {"the sysctl net.ipv4.tcp_wmem", facts->send_buffer, facts->send_buffer * facts->lanes},
        {"the sysctl net.ipv4.tcp_rmem", facts->receive_buffer,
         facts->receive_buffer / 2 * facts->lanes},
    };
    size_t tightest = 0;
    for (size_t i = 1; i < ARRAY_SIZE(limits); i++)
        if (limits[i].window && limits[i].window < limits[tightest].window)
            tightest = i;
    double most = (double)limits[tightest].window * SECOND / (double)facts->round_trip;
    char remedy[128];
    snprintf(remedy, sizeof(remedy), "raise its maximum to %.0f or more, on both hosts",
             2 * (double)limits[tightest].setting * facts->rate / most);
    checks_add(checks, "window", most < facts->rate ? remedy : NULL,
               "%s, at %s, allows %.2f Gb/s over this round trip", limits[tightest].name,
               text_of_size(limits[tightest].setting).text, gigabits(most));
}

void check_tcp_facts(const struct tcp_facts *facts, json_t *checks)
{
    checks_add(checks, "speed", NULL,
               "a burst on one connection reached %s at %.2f Gb/s; large tensors use %u; the round "
               "trip is %s",
               facts->peer, gigabits(facts->rate), facts->lanes,
               text_of_duration(facts->round_trip).text);
    check_encryption(facts, checks);
    if (facts->round_trip)
        check_window(facts, checks);
}
