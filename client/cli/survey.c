#include "client/cli/survey.h"

#include "common/json_members.h"

#define HOSTS_MAX 4096
#define DEFAULT_TIMEOUT (3 * SECOND)

const struct flag peers_flag = {"peers", NULL, "also on the hosts that this one leads to", 0};

struct survey {
    struct session *session;
    bool follows_waits;
    json_t *seen; /* by boot identity */
    size_t count;
    struct {
        json_t *place; /* {"boot", "address"} */
        tensord_op *question;
    } hosts[HOSTS_MAX];
};

static bool visit(struct survey *survey, const char *boot, const char *address, struct error *error)
{
    if (!*address || json_object_get(survey->seen, boot) || survey->count == HOSTS_MAX)
        return true;
    int64_t timeout = survey->session->settings.timeout;
    tensord_error *failure;
    if (tensord_query(survey->session->client,
                      TENSORD_OPTIONS(query, .flags = TENSORD_ASYNC, .topic = "own_waits",
                                      .peer = address,
                                      .timeout_ns = timeout ? timeout : DEFAULT_TIMEOUT),
                      &survey->hosts[survey->count].question, &failure) != TENSORD_OK)
        return adopt_failure(failure, error);
    json_object_set(survey->seen, boot, json_true());
    survey->hosts[survey->count++].place = json_pack("{ss ss}", "boot", boot, "address", address);
    return true;
}

static bool go_on_from(struct survey *survey, const json_t *answer, bool to_all,
                       struct error *error)
{
    json_t *addresses = json_object_get(answer, "addresses");
    json_object_set(survey->seen, member_text(answer, "boot"), json_true());
    const char *boot;
    json_t *value;
    json_object_foreach (to_all ? addresses : NULL, boot, value)
        if (!visit(survey, boot, member_text(addresses, boot), error))
            return false;
    static const char *const lists[] = {"receives", "parked"};
    for (size_t list = 0; list < ARRAY_SIZE(lists); list++) {
        size_t i;
        json_array_foreach (json_object_get(answer, lists[list]), i, value) {
            boot = member_text(value, "peer_boot");
            if (!visit(survey, boot, member_text(addresses, boot), error))
                return false;
        }
    }
    return true;
}

static bool take_answer(struct survey *survey, size_t position, json_t *result, struct error *error)
{
    tensord_op *question = survey->hosts[position].question;
    json_t *place = survey->hosts[position].place;
    while (tensord_wait(question, TENSORD_FOREVER) != TENSORD_READY)
        continue;
    tensord_error *failure;
    if (tensord_op_status(question, &failure) != TENSORD_OK) {
        adopt_failure(failure, error);
        json_object_set_new(place, "error", json_string(error->message));
        json_array_append(json_object_get(result, "silent"), place);
        return position > 0;
    }
    json_t *answer = json_loads(tensord_op_result(question)->json, JSON_ALLOW_NUL, NULL);
    json_object_set(answer, "address", json_object_get(place, "address"));
    return json_array_append_new(json_object_get(result, "hosts"), answer) == 0
               ? go_on_from(survey, answer, position == 0 || !survey->follows_waits, error)
               : error_set(error, STATUS_INTERNAL, "the answer of %s is not JSON",
                           member_text(place, "address"));
}

json_t *survey_hosts(struct session *session, bool follows_waits, struct error *error)
{
    struct survey survey = {
        .session = session, .follows_waits = follows_waits, .seen = json_object()};
    json_t *result = json_pack("{s[] s[]}", "hosts", "silent");
    bool is_done = visit(&survey, "", "local", error);
    for (size_t i = 0; i < survey.count; i++) {
        is_done = is_done && take_answer(&survey, i, result, error);
        tensord_op_free(survey.hosts[i].question);
        json_decref(survey.hosts[i].place);
    }
    json_decref(survey.seen);
    if (is_done)
        return result;
    json_decref(result);
    return NULL;
}
