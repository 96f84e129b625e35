#include "common/address.h"
#include "tests/unit/suite.h"

#include <netdb.h>

static const char *const good[][2] = {
    {"node2", "node2:7470"},
    {"Node-2.Example:1", "node-2.example:1"},
    {"192.0.2.1:65535", "192.0.2.1:65535"},
    {"0.0.0.0:0", "0.0.0.0:0"},
    {"[2001:DB8::1]:9", "[2001:db8::1]:9"},
    {"[::1]", "[::1]:7470"},
    {"2001:db8::1", "[2001:db8::1]:7470"},
    {"[fe80::1%Eth0]:9", "[fe80::1%Eth0]:9"},
};

START_TEST(an_address_has_one_spelling)
{
    struct address address;
    struct error error;
    ck_assert(address_parse(bytes_of_string(good[_i][0]), ADDRESS_DEFAULT_PORT, &address, &error));
    struct address_text text = address_format(&address);
    ck_assert_str_eq(text.text, good[_i][1]);
}

static const char *const bad[][2] = {
    {"", "empty"},
    {":7470", "host is missing"},
    {"[]", "host is missing"},
    {"node:", "port"},
    {"node:65536", "port"},
    {"node:-1", "port"},
    {"node:4294967297", "port"},
    {"[::1", "[address]:port"},
    {"[::1]7470", "[address]:port"},
    {"[node]:1", "write host"},
    {"a:b:c", "write host"},
    {"two words", "write host"},
    {"n\xC3\xB6"
     "de",
     "write host"},
};

START_TEST(a_bad_address_is_explained)
{
    struct address address;
    struct error error;
    ck_assert(!address_parse(bytes_of_string(bad[_i][0]), 1, &address, &error));
    ck_assert_int_eq(error.status, STATUS_INVALID_ARGUMENT);
    ck_assert_msg(strstr(error.message, bad[_i][1]), "%s", error.message);
}

START_TEST(a_host_may_reach_its_limit_and_hides_no_nul)
{
    uint8_t text[ADDRESS_HOST_MAX + 1];
    memset(text, 'a', sizeof(text));
    struct address address;
    struct error error;
    ck_assert(address_parse((struct bytes){text, sizeof(text) - 1}, 1, &address, &error));
    ck_assert(!address_parse((struct bytes){text, sizeof(text)}, 1, &address, &error));
    text[3] = '\0';
    ck_assert(!address_parse((struct bytes){text, 8}, 1, &address, &error));
}

static const struct {
    const char *text;
    const char *of_socket;
    bool is_wildcard;
} numeric[] = {
    {"127.0.0.1:80", "127.0.0.1:80", false}, {"[::ffff:127.0.0.1]:80", "127.0.0.1:80", false},
    {"[0:0::1]:80", "[::1]:80", false},      {"0.0.0.0:80", "0.0.0.0:80", true},
    {"[0::0]:80", "[::]:80", true},
};

START_TEST(a_numeric_address_comes_back_from_its_socket_form)
{
    struct address address;
    struct error error;
    struct addrinfo *candidates;
    ck_assert(address_parse(bytes_of_string(numeric[_i].text), 1, &address, &error));
    ck_assert(address_is_wildcard(&address) == numeric[_i].is_wildcard);
    ck_assert_int_eq(address_resolve(&address, AI_NUMERICHOST, &candidates), 0);
    address = address_of_socket(candidates->ai_addr);
    freeaddrinfo(candidates);
    struct address_text text = address_format(&address);
    ck_assert_str_eq(text.text, numeric[_i].of_socket);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, an_address_has_one_spelling, 0, ARRAY_SIZE(good));
    tcase_add_loop_test(tests, a_bad_address_is_explained, 0, ARRAY_SIZE(bad));
    tcase_add_test(tests, a_host_may_reach_its_limit_and_hides_no_nul);
    tcase_add_loop_test(tests, a_numeric_address_comes_back_from_its_socket_form, 0,
                        ARRAY_SIZE(numeric));
}
