/* What limits a TCP link: the wire, encryption, or the kernel's buffers. */
#pragma once

#include "common/util.h"

#include <jansson.h>

/* Rates are in bytes a second. */
struct tcp_facts {
    const char *peer;
    unsigned lanes;
    bool is_encrypted;
    double rate;        /* of a burst on one connection */
    int64_t round_trip; /* the shortest that the kernel has seen */
    uint64_t arriving;  /* limits.arriving */

    double cipher_rate;   /* of one core */
    uint64_t send_buffer; /* the most that the kernel gives a connection; 0 if unknown */
    uint64_t receive_buffer;
};

/* Fills the last three. It takes some milliseconds, on any thread. */
void tcp_facts_of_host(struct tcp_facts *facts);

void check_tcp_facts(const struct tcp_facts *facts, json_t *checks);
