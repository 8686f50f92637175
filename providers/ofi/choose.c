/* Asks libfabric what it has, and picks from the answer. */
#include "base/error.h"
#include "base/text.h"
#include "ofi/setup.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* Below 1.18, efa does not use its device's reads. The structs are those of 1.17 until 1.20. */
struct fi_info *ofi_getinfo(uint64_t flags, const struct fi_info *hints)
{
    struct fi_info *found = NULL;
    uint32_t api = (uint32_t)min_u64(ofi_library.version, FI_VERSION(1, 18));
    ofi_library.getinfo(api, NULL, NULL, flags, hints, &found);
    return found;
}

struct fi_info *ofi_query(const char *provider, enum fi_ep_type type)
{
    struct fi_info *hints = ofi_library.dupinfo(NULL);
    if (!hints)
        return NULL;
    /* No ordering is asked for: packets are numbered, and shm reads faster without it. */
    hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_REMOTE_READ |
                  (provider && ofi_profile_for(provider)->has_shm_inside ? FI_REMOTE_COMM : 0);
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV;
    if (type == FI_EP_MSG) {
        hints->caps |= FI_WRITE | FI_REMOTE_WRITE;
        hints->mode |= FI_RX_CQ_DATA; /* which costs nothing, since no write has any */
    }
    hints->ep_attr->type = type;
    hints->ep_attr->rx_ctx_cnt = type == FI_EP_MSG ? FI_SHARED_CONTEXT : 0;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    hints->domain_attr->threading = FI_THREAD_DOMAIN; /* each lane has a domain, under its lock */
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->fabric_attr->prov_name = provider ? strdup(provider) : NULL;
    struct fi_info *found =
        !provider || hints->fabric_attr->prov_name ? ofi_getinfo(0, hints) : NULL;
    if (!found && provider && ofi_profile_for(provider)->asks_for_shared_receives &&
        ofi_library_forgo_sharing())
        found = ofi_getinfo(0, hints);
    ofi_library.freeinfo(hints);
    return found;
}

struct fi_info *ofi_query_all(void)
{
    struct fi_info *all = ofi_query("verbs", FI_EP_MSG);
    struct fi_info **end = &all;
    while (*end)
        end = &(*end)->next;
    *end = ofi_query(NULL, FI_EP_RDM);
    return all;
}

bool ofi_has_core_provider(const struct fi_info *list, const char *name)
{
    size_t length = strcspn(name, ";");
    for (; list; list = list->next)
        if (strcspn(list->fabric_attr->prov_name, ";") == length &&
            strncmp(list->fabric_attr->prov_name, name, length) == 0)
            return true;
    return false;
}

/* Asking for a core provider also brings the layers over it; `exact` leaves those out. */
static bool is_of(const struct fi_info *info, const char *provider, bool exact)
{
    /* efa's second fabric overstates how large a message it can send. */
    if (info->fabric_attr->name && strcmp(info->fabric_attr->name, "efa-direct") == 0)
        return false;
    /* verbs lists each NVIDIA card again for XRC, which cannot talk to the card's other name. */
    const char *suffix = strrchr(info->domain_attr->name, '-');
    if ((suffix && strcmp(suffix, "-xrc") == 0) ||
        (info->ep_attr->type == FI_EP_MSG && nic_address(info).any.sa_family == AF_UNSPEC))
        return false;
    return !exact || strcmp(info->fabric_attr->prov_name, provider) == 0;
}

static size_t find_nics(const struct fi_info *list, const char *provider, bool exact,
                        const struct ofi_request *request, const struct fi_info *nics[OFI_MAX_NICS])
{
    size_t count = 0;
    for (const struct fi_info *info = list; info; info = info->next)
        if (is_of(info, provider, exact))
            count = nics_consider(nics, count, info, request);
    return count;
}

/* tcp is chosen by its RDM endpoints, since 1.17 has an older one with only the others. */
static int choose_nics(const char *provider, const struct ofi_request *request,
                       struct ofi_choice *choice, parcel_error *error)
{
    if (ofi_profile_for(provider)->is_connected && choice->list->ep_attr->type != FI_EP_MSG) {
        struct fi_info *connected = ofi_query(provider, FI_EP_MSG);
        choice->count = find_nics(connected, provider, true, request, choice->nics);
        ofi_library.freeinfo(choice->list);
        choice->list = connected;
    }
    if (choice->count == 0)
        return fail(error, PARCEL_EFABRIC, "the provider has no connected endpoints");
    int status = nics_check_names(choice->nics, choice->count, request, error);
    size_t count = nics_keep_best(choice->nics, choice->count, request);
    choice->count = 0;
    for (size_t place = 0; place < count; place++)
        if (!(request->skipped_nics >> place & 1))
            choice->nics[choice->count++] = choice->nics[place];
    return choice->count > 0 ? status : fail(error, PARCEL_EFABRIC, "no NIC is left");
}

static void append_once(parcel_error *list, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = list->text; (at = strstr(at, name)) != NULL; at++)
        if ((at == list->text || at[-1] == ' ') && (at[length] == ',' || at[length] == '\0'))
            return;
    error_append(list, "%s%s", list->text[0] ? ", " : "", name);
}

static int refuse_provider(const char *name, parcel_error *error)
{
    parcel_error usable = {0};
    struct fi_info *all = ofi_query_all();
    for (const struct fi_info *info = all; info; info = info->next) {
        const char *public_name = ofi_profile_for(info->fabric_attr->prov_name)->public_name;
        append_once(&usable, public_name ? public_name : info->fabric_attr->prov_name);
    }
    ofi_library.freeinfo(all);
    struct fi_info *installed = ofi_getinfo(FI_PROV_ATTR_ONLY, NULL);
    const char *why = "libfabric offers no such provider on this host";
    append_once(&usable, "local");
    if (strcmp(name, "auto") == 0)
        why = "no network provider is usable";
    else if (ofi_has_core_provider(installed, name))
        why = ofi_why_unusable(name);
    ofi_library.freeinfo(installed);
    const char *filter = getenv("FI_PROVIDER");
    fail(error, PARCEL_EFABRIC, "provider \"%s\" is not available: %s; the usable providers are %s",
         name, why, usable.text);
    if (filter)
        error_append(error, " (with FI_PROVIDER=%s)", filter);
    return PARCEL_EFABRIC;
}

int ofi_choose(const struct ofi_request *request, struct ofi_choice *choice, parcel_error *error)
{
    char name[128] = "";
    for (size_t from = 0, to = 0; request->provider[from] && to < sizeof name - 1; from++)
        if (!isspace((unsigned char)request->provider[from]))
            name[to++] = text_lower(request->provider[from]);
    const char *const as_given[] = {name, NULL};
    const char *const *ours = ofi_candidates_for(name);
    parcel_error interfaces = {0};

    for (const char *const *candidate = ours ? ours : as_given; *candidate; candidate++) {
        choice->list = ofi_query(
            *candidate, ofi_has_queue_pairs(ofi_profile_for(*candidate)) ? FI_EP_MSG : FI_EP_RDM);
        choice->count = find_nics(choice->list, *candidate, ours != NULL, request, choice->nics);
        if (choice->count > 0)
            return choose_nics(choice->nics[0]->fabric_attr->prov_name, request, choice, error);
        for (const struct fi_info *info = choice->list; info; info = info->next)
            if (is_of(info, *candidate, ours != NULL))
                append_once(&interfaces, info->domain_attr->name);
        ofi_library.freeinfo(choice->list);
        choice->list = NULL;
    }
    if (interfaces.text[0] == '\0')
        return refuse_provider(name, error);
    return fail(error, PARCEL_EFABRIC, "provider %s has no interface \"%s\"; it has %s", name,
                request->interface, interfaces.text);
}

struct link_traits ofi_traits(const struct fi_info *info, const struct ofi_request *request)
{
    const struct ofi_profile *profile = ofi_profile_for(info->fabric_attr->prov_name);
    struct link_traits traits = profile->traits;
    size_t largest = info->ep_attr->max_msg_size;
    size_t largest_packet =
        profile->has_fixed_packets ? min_u64(traits.packet_size, largest) : largest;
    size_t largest_read = profile->has_fixed_reads ? min_u64(traits.read_size, largest) : largest;
    traits.packet_size =
        min_u64(request->packet_size ? request->packet_size : traits.packet_size, largest_packet);
    traits.read_size =
        min_u64(request->read_size ? request->read_size : traits.read_size, largest_read);
    traits.first_read_size = min_u64(traits.first_read_size, traits.read_size);
    traits.read_window = max_u64(8 * MIB, 2 * traits.read_size);
    traits.read_ahead = 4 * MIB; /* more would leave the cache before it is used */
    traits.batch_size = min_u64(traits.batch_size, traits.packet_size);
    traits.inject_size =
        min_u64(min_u64(traits.inject_size, info->tx_attr->inject_size), traits.packet_size);
    traits.transmits = min_u64(traits.transmits, info->tx_attr->size);
    traits.read_segments = min_u64(traits.read_segments,
                                   min_u64(info->tx_attr->iov_limit, info->tx_attr->rma_iov_limit));
    if (info->tx_attr->iov_limit < LINK_MAX_PIECES)
        traits.gather_size = SIZE_MAX;
    /* A zero-copy reply can take its bytes after a later, copied one has. */
    if (getenv("FI_TCP_ZEROCOPY_SIZE") || getenv("FI_NET_ZEROCOPY_SIZE"))
        traits.reads_in_order = false;
    traits.needs_local_mr = info->domain_attr->mr_mode & FI_MR_LOCAL;
    traits.mrs_lock_pages = info->domain_attr->mr_mode & FI_MR_ALLOCATED;
    return traits;
}

void ofi_describe(const struct fi_info *const *nics, size_t count,
                  struct ofi_description *description)
{
    const struct fi_info *info = nics[0];
    parcel_error names = {0};
    for (size_t i = 0; i < count; i++)
        error_append(&names, "%s%s", i ? "," : "", nics[i]->domain_attr->name);
    const char *provider = info->fabric_attr->prov_name;
    const struct ofi_profile *profile = ofi_profile_for(provider);
    uint32_t version = ofi_library.version;
    description->address = nic_address(info);
    description->stays_on_host =
        net_is_loopback(&description->address) || profile->uses_shared_memory_files;
    description->max_peers = profile->max_peers;
    description->is_hardware = profile->is_hardware;
    snprintf(description->provider, sizeof description->provider, "%s",
             profile->public_name ? profile->public_name : provider);
    snprintf(description->interface, sizeof description->interface, "%.127s", names.text);
    snprintf(description->protocol, sizeof description->protocol, "%.20s (protocol %u.%u)",
             provider, info->ep_attr->protocol & 0xffU, info->ep_attr->protocol_version & 0xffU);
    snprintf(description->summary, sizeof description->summary, "%.32s on %s, libfabric %u.%u",
             provider, description->interface, FI_MAJOR(version), FI_MINOR(version));
}
