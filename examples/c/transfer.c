/* Publishes a matrix, or receives it. Run `transfer put` on one host and `transfer get HOST` on
 * another, in either order. With no arguments it does both on this host.
 *
 *     cc transfer.c -o transfer $(pkg-config --cflags --libs tensord)
 */
#include <stdio.h>
#include <string.h>
#include <tensord.h>

static tensord_status put(tensord_client *client, tensord_error **error)
{
    const float values[2][3] = {{1, 2, 3}, {4, 5, 6}};
    return tensord_publish(client,
                           TENSORD_OPTIONS(publish, .name = "matrix", .step = 7,
                                           .dtype = TENSORD_FLOAT32, TENSORD_SHAPE(2, 3),
                                           .data = values),
                           NULL, error);
}

static tensord_status get(tensord_client *client, const char *peer, tensord_error **error)
{
    float values[2][3];
    tensord_status status =
        tensord_receive(client,
                        TENSORD_OPTIONS(receive, .peer = peer, .name = "matrix", .step = 7,
                                        .dtype = TENSORD_FLOAT32, TENSORD_SHAPE(2, 3),
                                        .data = values, .timeout_ns = 30 * TENSORD_SECOND),
                        NULL, error);
    for (int row = 0; status == TENSORD_OK && row < 2; row++)
        printf("%g %g %g\n", values[row][0], values[row][1], values[row][2]);
    return status;
}

int main(int argc, char **argv)
{
    bool puts_it = argc == 1 || (argc == 2 && strcmp(argv[1], "put") == 0);
    bool gets_it = argc == 1 || (argc == 3 && strcmp(argv[1], "get") == 0);
    if (!puts_it && !gets_it) {
        fprintf(stderr, "usage: transfer [put | get PEER]\n");
        return 2;
    }

    tensord_client *client;
    tensord_error *error = NULL;
    tensord_status status = tensord_connect(NULL, &client, &error);
    if (status == TENSORD_OK && puts_it)
        status = put(client, &error);
    if (status == TENSORD_OK && gets_it)
        status = get(client, argc == 3 ? argv[2] : "local", &error);
    if (status != TENSORD_OK)
        fprintf(stderr, "%s: %s\n%s", tensord_status_name(status), tensord_error_message(error),
                tensord_error_report(error));
    tensord_error_free(error);
    tensord_close(client);
    return status != TENSORD_OK;
}
