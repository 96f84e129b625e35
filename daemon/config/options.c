#include "daemon/config/options.h"

#include <getopt.h>
#include <stdlib.h>

const char options_help[] =
    "Usage: tensord [--config FILE] [--set SECTION.KEY=VALUE]... [--check]\n"
    "\n"
    "Moves tensors between this host's processes and other hosts, over RDMA or TCP.\n"
    "It stays in the foreground. SIGHUP reloads the settings; SIGTERM stops it.\n"
    "\n"
    "  -c, --config FILE            read this ini file, and then FILE.d/*.ini\n"
    "  -s, --set SECTION.KEY=VALUE  set one key, outranking the file\n"
    "      --check                  print the settings that would be in force, and exit\n"
    "  -q, --quiet                  with --check, print only what is wrong\n"
    "      --check-key FILE         exit with 0 only if the daemon would accept this key file\n"
    "      --private FOLDER         run as one job's daemon: make FOLDER for the socket, stop\n"
    "                               when the pipe on standard input closes, and remove FOLDER\n"
    "      --keys                   explain every key, as a commented ini file\n"
    "  -V, --version                print the version\n"
    "  -h, --help                   print this\n";

static const struct option flags[] = {
    {"config", required_argument, NULL, 'c'},   {"set", required_argument, NULL, 's'},
    {"check", no_argument, NULL, ACTION_CHECK}, {"quiet", no_argument, NULL, 'q'},
    {"keys", no_argument, NULL, ACTION_KEYS},   {"version", no_argument, NULL, 'V'},
    {"help", no_argument, NULL, 'h'},           {"check-key", required_argument, NULL, 'k'},
    {"private", required_argument, NULL, 'p'},  {0},
};

bool options_parse(int argc, char **argv, struct options *options, struct error *error)
{
    const char **overrides = calloc((size_t)argc + 1, sizeof(*overrides));
    *options = (struct options){.source.overrides = overrides};
    if (!overrides)
        return error_no_memory(error);
    for (int flag, at = optind; (flag = getopt_long(argc, argv, "+:c:s:qVh", flags, NULL)) != -1;
         at = optind) {
        if (flag == '?' || flag == ':')
            return error_set(error, STATUS_INVALID_ARGUMENT, "%s %.100s; see tensord --help",
                             flag == ':' ? "no value after" : "unknown option", argv[at]);
        if (flag == 'c' && options->source.file)
            return error_set(error, STATUS_INVALID_ARGUMENT, "--config can be given only once");
        if (flag == 'c')
            options->source.file = optarg;
        else if (flag == 's')
            overrides[options->source.override_count++] = optarg;
        else if (flag == 'q')
            options->quiet = true;
        else if (flag == 'p')
            options->source.private_folder = optarg;
        else if (flag == 'k')
            options->key_to_check = optarg;
        else
            options->action = flag == 'V' ? ACTION_VERSION : flag == 'h' ? ACTION_HELP : flag;
    }
    if (options->key_to_check)
        options->action = ACTION_CHECK_KEY;
    if (options->source.private_folder && !*options->source.private_folder)
        return error_set(error, STATUS_INVALID_ARGUMENT, "--private needs a folder");
    if (optind < argc)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "unexpected argument \"%.100s\"; a file is named with --config",
                         argv[optind]);
    return true;
}

void options_free(struct options *options)
{
    free((void *)options->source.overrides);
}
