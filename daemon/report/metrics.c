/* Anyone who reaches the port may scrape, so connections, their buffers and the loop's time are all
 * bounded. */
#include "daemon/report/metrics.h"

#include "common/address.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <stdlib.h>

#define DEFAULT_PORT 9470
#define CONNECTIONS_MAX 32
#define REQUEST_SIZE_MAX (16 * KIB)
#define IDLE_SECONDS 10
/* A page is reused for this many times as long as it took to make. */
#define PAGE_LIFE_FACTOR 10

struct metrics {
    struct context *context;
    metrics_status *status;
    void *argument;
    struct evhttp *http;
    struct evconnlistener *listener;
    struct event *resume;
    struct address_text address;
    /* evhttp neither limits connections nor says when one ends, so each new one ends the oldest. */
    struct bufferevent *connections[CONNECTIONS_MAX];
    size_t oldest;
    char *page;
    size_t page_size;
    int64_t page_expiry;
};

/* evhttp takes the listener's argument for itself. */
static struct metrics *serving;

static void end_connection(struct bufferevent **connection)
{
    if (!*connection)
        return;
    shutdown(bufferevent_getfd(*connection), SHUT_RDWR);
    bufferevent_decref(*connection);
    *connection = NULL;
}

static struct bufferevent *on_connection(struct event_base *base, void *argument)
{
    struct metrics *metrics = argument;
    struct bufferevent **slot = &metrics->connections[metrics->oldest++ % CONNECTIONS_MAX];
    end_connection(slot);
    *slot = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    if (*slot) {
        bufferevent_incref(*slot);
        bufferevent_setwatermark(*slot, EV_READ, 0, 2 * REQUEST_SIZE_MAX);
    }
    /* The listener would otherwise take its whole backlog before any ended connection is closed. */
    evconnlistener_disable(metrics->listener);
    event_add(metrics->resume, &(struct timeval){.tv_usec = 1000});
    return *slot;
}

/* Out of descriptors, a listener stays readable, and would spin. */
static void on_accept_error(struct evconnlistener *listener, void *http)
{
    (void)http;
    evconnlistener_disable(listener);
    event_add(serving->resume, &(struct timeval){.tv_sec = 1});
}

static void on_resume(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct metrics *metrics = argument;
    evconnlistener_enable(metrics->listener);
}

static bool refresh_page(struct metrics *metrics)
{
    int64_t start = monotonic_now();
    if (start < metrics->page_expiry)
        return true;
    free(metrics->page);
    metrics->page = NULL;
    FILE *stream = open_memstream(&metrics->page, &metrics->page_size);
    if (!stream)
        return false;
    json_t *status = metrics->status(metrics->argument);
    metrics_print(stream, metrics->context, status);
    bool is_whole = status && !ferror(stream);
    json_decref(status);
    if (fclose(stream) != 0 || !is_whole)
        return false;
    metrics->page_expiry = start + PAGE_LIFE_FACTOR * (monotonic_now() - start);
    return true;
}

static void on_scrape(struct evhttp_request *request, void *argument)
{
    struct metrics *metrics = argument;
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    if (!refresh_page(metrics) || evbuffer_add(body, metrics->page, metrics->page_size) < 0) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
    evhttp_add_header(headers, "Connection", "close");
    evhttp_send_reply(request, HTTP_OK, "OK", NULL);
}

static bool listen_on(struct metrics *metrics, const char *text, int inherited_fd,
                      struct error *error)
{
    struct address address;
    if (!address_parse(bytes_of_string(text), DEFAULT_PORT, &address, error))
        return false;
    errno = EADDRNOTAVAIL; /* a failed lookup sets none */
    struct evhttp_bound_socket *bound =
        inherited_fd >= 0
            ? evhttp_accept_socket_with_handle(metrics->http, inherited_fd)
            : evhttp_bind_socket_with_handle(metrics->http, address.host, address.port);
    struct sockaddr_storage name;
    socklen_t size = sizeof(name);
    if (!bound ||
        getsockname(evhttp_bound_socket_get_fd(bound), (struct sockaddr *)&name, &size) < 0)
        return error_set_errno(error, errno, "daemon.metrics: cannot listen on %s",
                               address_format(&address).text);
    address = address_of_socket((struct sockaddr *)&name);
    metrics->address = address_format(&address);
    evutil_make_socket_closeonexec(evhttp_bound_socket_get_fd(bound));
    metrics->listener = evhttp_bound_socket_get_listener(bound);
    evconnlistener_set_error_cb(metrics->listener, on_accept_error);
    return true;
}

static bool set_up(struct metrics *metrics, int inherited_fd, struct error *error)
{
    const struct context *context = metrics->context;
    metrics->http = evhttp_new(context->base);
    metrics->resume = evtimer_new(context->base, on_resume, metrics);
    if (!metrics->http || !metrics->resume ||
        evhttp_set_cb(metrics->http, "/metrics", on_scrape, metrics) != 0)
        return error_no_memory(error);
    evhttp_set_allowed_methods(metrics->http, EVHTTP_REQ_GET);
    evhttp_set_max_headers_size(metrics->http, REQUEST_SIZE_MAX);
    evhttp_set_max_body_size(metrics->http, 0);
    evhttp_set_timeout(metrics->http, IDLE_SECONDS);
    evhttp_set_bevcb(metrics->http, on_connection, metrics);
    return listen_on(metrics, context->settings->metrics, inherited_fd, error);
}

struct metrics *metrics_new(struct context *context, int inherited_fd, metrics_status *status,
                            void *argument, struct error *error)
{
    struct metrics *metrics = calloc(1, sizeof(*metrics));
    if (!metrics) {
        error_no_memory(error);
        return NULL;
    }
    *metrics = (struct metrics){.context = context, .status = status, .argument = argument};
    serving = metrics;
    if (set_up(metrics, inherited_fd, error))
        return metrics;
    metrics_free(metrics);
    return NULL;
}

int metrics_listener_fd(const struct metrics *metrics)
{
    return evconnlistener_get_fd(metrics->listener);
}

const char *metrics_address(const struct metrics *metrics)
{
    return metrics->address.text;
}

void metrics_free(struct metrics *metrics)
{
    if (!metrics)
        return;
    if (metrics->http)
        evhttp_free(metrics->http);
    if (metrics->resume)
        event_free(metrics->resume);
    for (size_t i = 0; i < CONNECTIONS_MAX; i++)
        end_connection(&metrics->connections[i]);
    serving = NULL;
    free(metrics->page);
    free(metrics);
}
