/* Opens a port's libfabric links, and shares the NICs out among them. */
#include "base/error.h"
#include "ofi/setup.h"
#include "rails/rails.h"

#include <sys/mman.h>
#include <sys/resource.h>

enum { SMALLEST_PACKET = 256, USUAL_PEERS = 64 };
#define PINNED_BY_A_LINK (6 * MIB)
#define PINNED_FOR_A_PEER (128 * KIB)

/* The limit does not hold for a process with CAP_IPC_LOCK, and this asks the kernel as it would. */
static bool may_pin(size_t size)
{
    void *memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    return memory != MAP_FAILED && munmap(memory, size) == 0;
}

/* Queue pairs are pinned too, and are made only as peers are met. That would be too late to fall
 * back. The pool and the cache may take half of the limit. */
static int check_locked_memory(const struct ofi_request *request, size_t links, parcel_error *error)
{
    struct rlimit locked;
    size_t needed =
        2 * links * (PINNED_BY_A_LINK + min_u64(request->peers, USUAL_PEERS) * PINNED_FOR_A_PEER);
    if (getrlimit(RLIMIT_MEMLOCK, &locked) != 0 || locked.rlim_cur >= needed || may_pin(needed))
        return 0;
    return fail(error, PARCEL_ENOMEM,
                "provider verbs needs to pin %s, and the limit on locked memory (ulimit -l) is %s",
                text_of_size(needed).text, text_of_size(locked.rlim_cur).text);
}

static int check_limits(const struct fi_info *info, const struct ofi_request *request, size_t links,
                        parcel_error *error)
{
    const char *provider = info->fabric_attr->prov_name;
    size_t max_peers = ofi_profile_for(provider)->max_peers;
    if (max_peers && request->peers > max_peers)
        return fail(error, PARCEL_EFABRIC,
                    "provider %s reaches %zu peers at most, and the job has %zu ranks", provider,
                    max_peers, request->peers);
    if (info->ep_attr->max_msg_size < SMALLEST_PACKET)
        return fail(error, PARCEL_EFABRIC,
                    "provider %s carries %zu bytes at most, and packets need %d", provider,
                    info->ep_attr->max_msg_size, SMALLEST_PACKET);
    if (ofi_profile_for(provider)->keeps_devices_open &&
        uverbs_is_doorbell_refused(info->domain_attr->name))
        return fail(error, PARCEL_EFABRIC,
                    "provider %s cannot use RDMA devices that were opened before a fork or a "
                    "change of user; fork before anything uses libfabric, or exec afterwards",
                    provider);
    return ofi_has_queue_pairs(ofi_profile_for(provider))
               ? check_locked_memory(request, links, error)
               : 0;
}

void ofi_close_links(struct link **links, size_t count)
{
    while (count-- > 0) {
        links[count]->methods->close(links[count]);
        links[count] = NULL;
    }
}

/* The lane's home is NIC `first`, and its other rails are those that follow. */
static int open_lane(const struct ofi_choice *choice, const struct ofi_request *request,
                     size_t first, struct link **link, parcel_error *error)
{
    struct link *rails[MAX_RAILS];
    size_t count = 0;
    size_t home = 0;
    int status = 0;
    for (size_t nic = 0; status == 0 && nic < choice->count; nic++) {
        if ((nic + choice->count - first) % choice->count >= min_u64(request->rails, MAX_RAILS))
            continue;
        home = nic == first ? count : home;
        status = ofi_open_link(choice->nics[nic], request, &rails[count], error);
        count += status == 0;
    }
    if (status == 0 && count == 1)
        *link = rails[0];
    else if (status < 0 || (status = rails_open(rails, count, home, link, error)) < 0)
        ofi_close_links(rails, count);
    return status;
}

static int open_lanes(const struct ofi_choice *choice, const struct ofi_request *request,
                      struct link **links, size_t count, struct ofi_description *description,
                      parcel_error *error)
{
    ofi_describe(choice->nics, choice->count, description);
    if (ofi_profile_for(choice->nics[0]->fabric_attr->prov_name)->has_one_lane)
        count = 1;
    description->links = count;
    description->nics = choice->count;
    description->rails = min_u64(choice->count, request->rails);
    int status = check_limits(choice->nics[0], request, count * description->rails, error);
    size_t turn = choice->count > 1 && status == 0
                      ? request->take_turns(request->turns_arg, description->interface, count)
                      : 0;
    snprintf(description->home, sizeof description->home, "%s",
             choice->nics[turn % choice->count]->domain_attr->name);
    for (size_t lane = 0; status == 0 && lane < count; lane++)
        if ((status = open_lane(choice, request, (turn + lane) % choice->count, &links[lane],
                                error)) < 0)
            ofi_close_links(links, lane);
    return status;
}

int ofi_open(const struct ofi_request *request, struct link **links, size_t count,
             struct ofi_description *description, parcel_error *error)
{
    struct ofi_choice choice = {0};
    *description = (struct ofi_description){0};
    int status = ofi_library_enter(request->provider, request->peers * count, error);
    if (status < 0)
        return status;
    status = ofi_choose(request, &choice, error);
    if (status == 0)
        status = open_lanes(&choice, request, links, count, description, error);
    ofi_library.freeinfo(choice.list);
    ofi_library_leave();
    return status;
}

size_t ofi_open_each_nic(const struct ofi_request *request, struct link *links[OFI_MAX_NICS],
                         struct words names[OFI_MAX_NICS])
{
    struct ofi_choice choice = {0};
    size_t count = 0;
    if (ofi_library_enter(request->provider, request->peers, NULL) < 0)
        return 0;
    if (ofi_choose(request, &choice, NULL) < 0)
        choice.count = 0;
    for (; count < choice.count &&
           ofi_open_link(choice.nics[count], request, &links[count], NULL) == 0;
         count++)
        snprintf(names[count].text, sizeof names->text, "%s",
                 choice.nics[count]->domain_attr->name);
    if (count < choice.count)
        ofi_close_links(links, count);
    ofi_library.freeinfo(choice.list);
    ofi_library_leave();
    return count < choice.count ? 0 : count;
}
