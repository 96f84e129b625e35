/* What tests can set and read. */
#include "tests/gpu/driver/driver.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

struct totals totals;
struct levels levels;
unsigned profile;
int64_t library_allowance = -1;

static uint64_t random_state;
static double failure_rate;
static struct planned_failure {
    const char *call; /* NULL: any that does not clean up */
    int calls_left, status;
} planned[16];

uint64_t random_below(uint64_t limit)
{
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (random_state >> 24) % limit;
}

int injected_failure(const char *call, bool cleans_up)
{
    int status = CUDA_OK;
    for (struct planned_failure *plan = planned; plan < planned + LENGTH(planned); plan++) {
        bool matches = plan->call ? !strcmp(plan->call, call) : !cleans_up;
        if (matches && plan->calls_left && !--plan->calls_left)
            status = plan->status;
    }
    if (!status && !cleans_up && failure_rate > 0 && random_below(1000000) < failure_rate * 1e6)
        status = NV_ERROR_UNKNOWN;
    totals.injected_failures += status != CUDA_OK;
    return status;
}

static void set_profile(const char *words)
{
    static const char *const names[] = {"no-batch",          "no-dma-buf", "needs-flush",
                                        "no-flush-call",     "no-pin",     "no-kernel",
                                        "load-synchronises", "may-leak"};
    profile = 0;
    while (*(words += strspn(words, ", "))) {
        size_t length = strcspn(words, ", "), bit = 0;
        while (strlen(names[bit]) != length || strncmp(names[bit], words, length) != 0)
            if (++bit == LENGTH(names))
                broken("no profile is called '%.*s'", (int)length, words);
        profile |= 1u << bit;
        words += length;
    }
}

static const char *setting(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "";
}

__attribute__((constructor)) void test_driver_reset(void)
{
    LOCKED;
    random_state = strtoull(setting("TEST_DRIVER_SEED"), NULL, 0);
    failure_rate = strtod(setting("TEST_DRIVER_FAIL_RATE"), NULL);
    set_profile(setting("TEST_DRIVER_PROFILE"));
    memset(planned, 0, sizeof planned);
    totals = (struct totals){.most_pinned_bytes = levels.pinned_bytes};
    library_allowance = -1;
    pthread_cond_broadcast(&driver_changed);
}

void test_driver_as_test(int change)
{
    caller.as_test += change;
}

void test_driver_seed(uint64_t seed)
{
    LOCKED;
    random_state = seed;
}

void test_driver_profile(const char *words)
{
    LOCKED;
    set_profile(words);
}

/* The exported name, which `call` may give without its version. */
static const char *call_named(const char *call)
{
#define CALL_NAME(name, ...) #name,
    static const char *const names[] = {CUDA_EVERY_CALL(CALL_NAME)};
    size_t length = strlen(call);
    for (size_t i = 0; i < LENGTH(names); i++)
        if (!strncmp(names[i], call, length) && (!names[i][length] || names[i][length] == '_'))
            return names[i];
    broken("there is no call '%s' to fail", call);
}

void test_driver_fail_call(const char *call, int nth, int status)
{
    LOCKED;
    struct planned_failure *plan = planned;
    while (plan->calls_left)
        if (++plan == planned + LENGTH(planned))
            broken("too many failures are planned");
    *plan = (struct planned_failure){.call = call ? call_named(call) : NULL,
                                     .calls_left = nth > 1 ? nth : 1,
                                     .status = status ? status : NV_ERROR_UNKNOWN};
}

void test_driver_fail_rate(double rate)
{
    LOCKED;
    failure_rate = rate;
}

void test_driver_fault(int device)
{
    LOCKED;
    EACH (context, context, CONTEXT)
        if (context->device == device)
            context_fault(context);
}

void test_driver_hold_library(int64_t after)
{
    LOCKED;
    library_allowance = after;
    pthread_cond_broadcast(&driver_changed);
}

void test_driver_release_library(void)
{
    test_driver_hold_library(-1);
}

int64_t test_driver_count(const char *name)
{
#define TOTAL(field) {#field, totals.field},
#define LEVEL(field) {#field, levels.field},
    LOCKED;
    const struct {
        const char *name;
        int64_t value;
    } counters[] = {{"alive", objects_alive(false)},
                    {"library_alive", objects_alive(true)},
                    TOTALS(TOTAL) LEVELS(LEVEL)};
    for (size_t i = 0; i < LENGTH(counters); i++)
        if (!strcmp(counters[i].name, name))
            return counters[i].value;
    broken("no counter is called '%s'", name);
}
