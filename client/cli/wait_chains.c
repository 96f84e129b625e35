#include "client/cli/wait_chains.h"

#include "client/cli/output.h"
#include "common/json_members.h"
#include "common/text.h"

struct graph {
    json_t *hosts;   /* by boot identity; a silent one has an "error" */
    json_t *serves;  /* by the identities of both hosts, and the receive's id */
    json_t *blocked; /* each process's blocking receive, by its host's identity and its pid */
    json_t *chains;  /* by what they end at */
};

struct label {
    char text[96];
};

static struct label label_of(const char *boot, const char *other, long long number)
{
    struct label label;
    snprintf(label.text, sizeof(label.text), "%.16s %.16s %lld", boot, other, number);
    return label;
}

static void add_host(struct graph *graph, json_t *host)
{
    const char *boot = member_text(host, "boot");
    size_t i;
    json_t *wait;
    json_object_set(graph->hosts, boot, host);
    json_array_foreach (json_object_get(host, "parked"), i, wait)
        json_object_set(
            graph->serves,
            label_of(boot, member_text(wait, "peer_boot"), member_integer(wait, "id")).text, wait);
    json_array_foreach (json_object_get(host, "receives"), i, wait) {
        json_object_set(wait, "host", json_object_get(host, "host"));
        json_object_set(wait, "boot", json_object_get(host, "boot"));
        if (member_is_true(wait, "blocking"))
            json_object_set(graph->blocked, label_of(boot, "", member_integer(wait, "pid")).text,
                            wait);
    }
}

static json_t *producer_of(const struct graph *graph, const json_t *wait)
{
    struct label label = label_of(member_text(wait, "peer_boot"), member_text(wait, "boot"),
                                  member_integer(wait, "id"));
    return json_object_get(json_object_get(graph->serves, label.text), "producer");
}

/* What the producer is blocked on in its turn, or NULL. */
static json_t *next_wait(const struct graph *graph, const json_t *wait)
{
    const json_t *producer = producer_of(graph, wait);
    struct label label =
        label_of(member_text(wait, "peer_boot"), "", member_integer(producer, "pid"));
    return producer ? json_object_get(graph->blocked, label.text) : NULL;
}

static json_t *chain_ending_at(struct graph *graph, const json_t *last)
{
    json_t *producer = producer_of(graph, last);
    const json_t *host = json_object_get(graph->hosts, member_text(last, "peer_boot"));
    struct label label = label_of(member_text(last, "peer_boot"), member_text(last, "peer"),
                                  member_integer(producer, "pid"));
    if (!json_object_get(graph->chains, label.text))
        json_object_set_new(
            graph->chains, label.text,
            json_pack("{sO? sO? sO? sO? s[]}", "host", json_object_get(last, "peer"), "process",
                      json_object_get(producer, "process"), "pid", json_object_get(producer, "pid"),
                      "silence", json_object_get(host, "error"), "waits"));
    return json_object_get(json_object_get(graph->chains, label.text), "waits");
}

/* Follows one wait to a cycle, to the end of its chain, or to a wait that has been placed.
 * `places` has each wait's position on the present path, and later its list. */
static void place(struct graph *graph, json_t *wait, json_t *deadlocks, json_t *places)
{
    json_t *path = json_array();
    json_t *list = NULL;
    struct label label;
    for (; wait; wait = next_wait(graph, wait)) {
        label = label_of(member_text(wait, "boot"), "", member_integer(wait, "id"));
        if ((list = json_object_get(places, label.text)))
            break;
        json_object_set_new(places, label.text, json_integer((json_int_t)json_array_size(path)));
        json_array_append(path, wait);
    }
    size_t cycle_start = json_is_integer(list) ? (size_t)json_integer_value(list) : SIZE_MAX;
    json_t *cycle = cycle_start == SIZE_MAX ? NULL : json_array();
    if (cycle) {
        list = json_array();
        json_array_append_new(deadlocks, json_pack("{so so}", "cycle", cycle, "waits", list));
    } else if (!list) {
        list = chain_ending_at(graph, json_array_get(path, json_array_size(path) - 1));
    }
    size_t i;
    json_array_foreach (path, i, wait) {
        json_array_append(i >= cycle_start ? cycle : list, wait);
        json_object_set(
            places, label_of(member_text(wait, "boot"), "", member_integer(wait, "id")).text, list);
    }
    json_decref(path);
}

void wait_chains_find(json_t *survey)
{
    struct graph graph = {json_object(), json_object(), json_object(), json_object()};
    json_t *deadlocks = json_array();
    json_t *chains = json_array();
    json_t *places = json_object();
    size_t i;
    const char *key;
    json_t *value;
    json_array_foreach (json_object_get(survey, "silent"), i, value)
        json_object_set(graph.hosts, member_text(value, "boot"), value);
    json_array_foreach (json_object_get(survey, "hosts"), i, value)
        add_host(&graph, value);
    json_object_foreach (graph.blocked, key, value)
        place(&graph, value, deadlocks, places);
    json_object_foreach (graph.chains, key, value)
        json_array_append(chains, value);
    json_object_set_new(survey, "deadlocks", deadlocks);
    json_object_set_new(survey, "chains", chains);
    json_t *const temporaries[] = {graph.hosts, graph.serves, graph.blocked, graph.chains, places};
    for (i = 0; i < ARRAY_SIZE(temporaries); i++)
        json_decref(temporaries[i]);
}

static void print_waits(const json_t *waits)
{
    size_t i;
    json_t *wait;
    json_array_foreach (waits, i, wait) {
        print_line(
            stdout, "  %s (pid %lld) on %s has waited %s for \"%s\" step %lld from %s",
            member_text(wait, "process"), member_integer(wait, "pid"), member_text(wait, "host"),
            text_of_duration((int64_t)(member_number(wait, "waited_s") * SECOND)).text,
            member_text(wait, "name"), member_integer(wait, "step"), member_text(wait, "peer"));
        if (*member_text(wait, "line"))
            print_line(stdout, "    at %s", member_text(wait, "line"));
    }
}

static void print_chain(const json_t *chain)
{
    const char *host = member_text(chain, "host");
    if (*member_text(chain, "silence"))
        print_line(stdout, "Waiting for %s, which is silent:", host);
    else if (*member_text(chain, "process"))
        print_line(stdout, "Waiting for %s (pid %lld) on %s, which is blocked on no receive:",
                   member_text(chain, "process"), member_integer(chain, "pid"), host);
    else
        print_line(stdout, "Waiting for %s, where no process is known to owe the tensor:", host);
    print_waits(json_object_get(chain, "waits"));
}

void wait_chains_print(const json_t *survey)
{
    const json_t *deadlocks = json_object_get(survey, "deadlocks");
    const json_t *chains = json_object_get(survey, "chains");
    size_t i;
    json_t *each;
    json_array_foreach (deadlocks, i, each) {
        puts("Deadlock: each of these waits for the next, and the last for the first:");
        print_waits(json_object_get(each, "cycle"));
        if (json_array_size(json_object_get(each, "waits")))
            puts("Waiting for that deadlock:");
        print_waits(json_object_get(each, "waits"));
    }
    json_array_foreach (chains, i, each)
        print_chain(each);
    if (!json_array_size(deadlocks) && !json_array_size(chains))
        puts("none of your processes is blocked on a receive");
    json_array_foreach (json_object_get(survey, "hosts"), i, each)
        if (member_integer(each, "omitted"))
            print_line(stdout, "%s has %lld more waits, which were not followed",
                       member_text(each, "host"), member_integer(each, "omitted"));
    json_array_foreach (json_object_get(survey, "silent"), i, each)
        print_line(stdout, "%s did not answer: %s", member_text(each, "address"),
                   member_text(each, "error"));
}
