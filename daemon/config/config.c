#include "daemon/config/config.h"

#include "common/address.h"
#include "common/socket_path.h"
#include "daemon/config/drop_ins.h"
#include "daemon/config/host.h"
#include "daemon/config/ignored.h"
#include "daemon/config/ini_file.h"
#include "daemon/config/keys.h"
#include "daemon/report/log.h"

#include <stdlib.h>
#include <sys/stat.h>

static struct config_entry find(json_t *entries, const char *section, const char *name)
{
    return entry_of(json_object_get(json_object_get(entries, section), name));
}

static bool gather(const struct config_source *source, json_t *entries, struct settings *settings,
                   struct error *error)
{
    if (!entries_add_variables(entries, error))
        return false;
    if (source->file && (!ini_file_read(entries, source->file, error) ||
                         !drop_ins_read(entries, source->file, &settings->ignored, error)))
        return false;
    for (size_t i = 0; i < source->override_count; i++)
        if (!entries_add_override(entries, source->overrides[i], error))
            return false;
    return true;
}

static bool apply_source(const struct config_source *source, struct settings *settings,
                         struct error *error)
{
    settings->private_folder = source->private_folder;
    settings->socket_is_given = source->given_socket != NULL;
    if (!source->given_socket)
        return ignored_find(settings, NULL, error);
    char *wanted = settings->socket;
    settings->socket = strdup(source->given_socket);
    bool ok = settings->socket ? ignored_find(settings, wanted, error) : error_no_memory(error);
    free(wanted);
    return ok;
}

static bool check_dialable(const char *text, struct error *error)
{
    struct address address;
    if (!address_parse(bytes_of_string(text), ADDRESS_DEFAULT_PORT, &address, error))
        return false;
    if (address.port == 0 || address_is_wildcard(&address))
        return error_set(error, STATUS_INVALID_ARGUMENT, "nobody can dial \"%.100s\"", text);
    return true;
}

static bool apply_path(const struct key *key, struct config_entry entry, struct settings *settings,
                       struct error *error)
{
    bool is_auto = strcasecmp(entry.value, KEY_AUTO) == 0;
    char *path = host_anchor_path(entry.value, is_auto ? NULL : entry.file, error);
    bool ok = path && key_parse(key, path, settings, error);
    if (ok && key->offset == offsetof(struct settings, socket))
        ok = socket_path_set(&(struct socket_path){0}, path, error);
    free(path);
    return ok;
}

static bool apply_key(const struct key *key, json_t *entries, struct settings *settings,
                      struct error *error)
{
    struct config_entry entry = find(entries, key->section, key->name);
    if (!entry.value)
        return key_parse(key, key->initial, settings, error);
    bool ok = key->type == KEY_PATH ? apply_path(key, entry, settings, error)
                                    : key_parse(key, entry.value, settings, error);
    if (ok && key->offset == offsetof(struct settings, advertise) && settings->advertise)
        ok = check_dialable(settings->advertise, error);
    return ok || error_prefix(error, "%s: %s.%s", entry.origin, key->section, key->name);
}

static bool apply_peers(json_t *peers, struct settings *settings, struct error *error)
{
    settings->peers = calloc(json_object_size(peers) + 1, sizeof(*settings->peers));
    if (!settings->peers)
        return error_no_memory(error);
    const char *key;
    json_t *object;
    json_object_foreach (peers, key, object) {
        const char *name = json_string_value(json_object_get(object, "name"));
        struct config_entry entry = entry_of(object);
        if (!check_dialable(entry.value, error))
            return error_prefix(error, "%s: peers.%s", entry.origin, name);
        struct named_peer *peer = &settings->peers[settings->peer_count++];
        *peer = (struct named_peer){strdup(name), strdup(entry.value)};
        if (!peer->name || !peer->address)
            return error_no_memory(error);
    }
    return true;
}

static bool apply_grants(json_t *entries, struct settings *settings, struct error *error)
{
    settings->grants = calloc(json_object_size(entries) + 1, sizeof(*settings->grants));
    if (!settings->grants)
        return error_no_memory(error);
    const char *section;
    json_t *members;
    json_object_foreach (entries, section, members) {
        if (!entries_is_namespace(section))
            continue;
        struct grant *grant = &settings->grants[settings->grant_count++];
        grant->space = strdup(section + strlen(SECTION_NAMESPACE));
        if (!grant->space)
            return error_no_memory(error);
        const char *users = find(entries, section, "users").value;
        const char *groups = find(entries, section, "groups").value;
        if ((users && !string_list_parse(users, &grant->users, error)) ||
            (groups && !string_list_parse(groups, &grant->groups, error)))
            return false;
    }
    return true;
}

bool config_load(const struct config_source *source, struct settings *settings, struct error *error)
{
    *settings = (struct settings){0};
    json_t *entries = json_object();
    bool ok = entries ? gather(source, entries, settings, error) : error_no_memory(error);
    for (size_t i = 0; ok && i < key_count; i++)
        ok = apply_key(&keys[i], entries, settings, error);
    ok = ok && apply_peers(json_object_get(entries, SECTION_PEERS), settings, error) &&
         apply_grants(entries, settings, error) && apply_source(source, settings, error) &&
         host_fill_settings(settings, source->file, error);
    json_decref(entries);
    if (!ok)
        config_free(settings);
    return ok;
}

bool config_keep_restart_keys(struct settings *next, const struct settings *current,
                              struct error *error)
{
    for (const struct key *key = keys; key < keys + key_count; key++) {
        if (key->reloads || key_is_equal(key, next, current))
            continue;
        /* Under a socket unit, not even a restart applies these. */
        bool is_the_units =
            next->socket_is_given && strncmp(key->name, "socket", strlen("socket")) == 0;
        if (!is_the_units &&
            !string_list_add(&next->awaiting_restart, error,
                             "%s.%s keeps its old value until a restart", key->section, key->name))
            return false;
        if (!key_copy(key, next, current))
            return error_no_memory(error);
    }
    next->socket_is_default = current->socket_is_default;
    return true;
}

void config_log_ignored(const struct settings *settings)
{
    const struct string_list *lists[] = {&settings->ignored, &settings->unused,
                                         &settings->awaiting_restart};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        for (size_t j = 0; j < lists[i]->count; j++)
            log_warning("%s", lists[i]->items[j]);
}

static void print_title(FILE *stream, const struct key *key)
{
    if (key == keys || strcmp(key->section, key[-1].section) != 0)
        fprintf(stream, "%s[%s]\n", key == keys ? "" : "\n", key->section);
}

void config_print(FILE *stream, const struct settings *settings)
{
    for (const struct key *key = keys; key < keys + key_count; key++) {
        print_title(stream, key);
        fprintf(stream, "%s = ", key->name);
        key_print(stream, key, settings);
        fputc('\n', stream);
    }
    fputs("\n[" SECTION_PEERS "]\n", stream);
    for (size_t i = 0; i < settings->peer_count; i++)
        fprintf(stream, "%s = %s\n", settings->peers[i].name, settings->peers[i].address);
    for (size_t i = 0; i < settings->grant_count; i++) {
        fputs("\n[" SECTION_NAMESPACE, stream);
        value_print(stream, settings->grants[i].space);
        fputs("]\nusers = ", stream);
        string_list_print(stream, &settings->grants[i].users);
        fputs("\ngroups = ", stream);
        string_list_print(stream, &settings->grants[i].groups);
        fputc('\n', stream);
    }
}

void config_print_keys(FILE *stream)
{
    fputs(
        "; Every key of tensord, with its default. To change one, remove the \";\" before it.\n"
        "; A reload applies all but those marked (restart). See tensord.ini(5).\n"
        "; The files tensord.ini.d/NAME.ini beside this one are read after it, and outrank it.\n\n",
        stream);
    for (const struct key *key = keys; key < keys + key_count; key++) {
        print_title(stream, key);
        fprintf(stream, "; %s%s\n;%s =%s%s\n", key->help, key->reloads ? "" : " (restart)",
                key->name, *key->initial ? " " : "", key->initial);
    }
    fputs("\n[" SECTION_PEERS "]\n"
          "; Short names for other daemons. Any daemon with the key can also be named by address.\n"
          ";node2 = 192.0.2.2:7470\n\n"
          "; Users reach only the namespace of their own name, until a section grants another.\n"
          ";[" SECTION_NAMESPACE "training]\n"
          ";users = root, 1001\n"
          ";groups = staff\n",
          stream);
}

void config_free(struct settings *settings)
{
    for (size_t i = 0; i < key_count; i++)
        key_clear(&keys[i], settings);
    for (size_t i = 0; i < settings->peer_count; i++) {
        free(settings->peers[i].name);
        free(settings->peers[i].address);
    }
    for (size_t i = 0; i < settings->grant_count; i++) {
        free(settings->grants[i].space);
        string_list_clear(&settings->grants[i].users);
        string_list_clear(&settings->grants[i].groups);
    }
    string_list_clear(&settings->ignored);
    string_list_clear(&settings->unused);
    string_list_clear(&settings->awaiting_restart);
    free(settings->key_original);
    free(settings->peers);
    free(settings->grants);
    *settings = (struct settings){0};
}

bool config_can_be_read_again(const struct config_source *source, struct error *error)
{
    struct stat file;
    return !source->file || !strcmp(source->file, "/dev/null") || stat(source->file, &file) < 0 ||
           S_ISREG(file.st_mode) ||
           error_set(error, STATUS_FAILED_PRECONDITION, "%s is not a regular file", source->file);
}
