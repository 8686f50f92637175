/* Matches NICs with the names that a site gives them, and ranks them. */
#include "base/error.h"
#include "base/interfaces.h"
#include "base/text.h"
#include "ofi/setup.h"

#include <limits.h>
#include <net/if.h>
#include <string.h>
#include <unistd.h>

/* ---- Addresses ---- */

enum reach {
    REACHES_LINK,
    REACHES_NETWORK_BY_IPV6,
    REACHES_NETWORK,
    REACHES_HOST_BY_IPV6,
    REACHES_HOST
};

static bool is_ip(const struct fi_info *info)
{
    return info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
           info->addr_format == FI_SOCKADDR_IN6;
}

union net_address nic_address(const struct fi_info *info)
{
    union net_address address = {.v6 = {0}};
    if (is_ip(info) && info->src_addr && info->src_addrlen <= sizeof address)
        memcpy(&address, info->src_addr, info->src_addrlen);
    return address;
}

static enum reach reach_of(const union net_address *address)
{
    bool is_v6 = address->any.sa_family == AF_INET6;
    if (net_is_loopback(address))
        return is_v6 ? REACHES_HOST_BY_IPV6 : REACHES_HOST;
    if (net_is_link_local(address))
        return REACHES_LINK;
    return is_v6 ? REACHES_NETWORK_BY_IPV6 : REACHES_NETWORK;
}

/* The address that leads to our peers is the best, and then one of the right reach. */
static int merit_of_address(const struct fi_info *info, const struct ofi_request *request)
{
    union net_address address = nic_address(info);
    int reach = (int)reach_of(&address);
    if (request->address && net_same_host(&address.any, request->address))
        return REACHES_HOST + 1;
    /* libfabric lists both loopback addresses, whether or not the host has them. */
    if (net_is_loopback(&address) && (!request->stays_on_host || !net_is_own(&address)))
        reach -= REACHES_HOST + 1;
    return reach;
}

static const struct fi_pci_attr *pci_of(const struct fi_info *info)
{
    const struct fi_bus_attr *bus = info->nic ? info->nic->bus_attr : NULL;
    return bus && bus->bus_type == FI_BUS_PCI ? &bus->attr.pci : NULL;
}

/* ---- Names ---- */

static bool has_address_of(const struct fi_info *info, const char *interface)
{
    union net_address own = nic_address(info);
    union net_address addresses[16];
    unsigned index = if_nametoindex(interface);
    int count = index ? interfaces_list_routable(index, addresses, count_of(addresses)) : 0;
    while (count > 0 && !net_same_host(&own.any, &addresses[count - 1].any))
        count--;
    return count > 0;
}

static bool is_card_of(const struct fi_pci_attr *pci, const char *interface)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%04x:%02x:%02x.%x/net/%s", pci->domain_id,
             pci->bus_id, pci->device_id, pci->function_id, interface);
    return access(path, F_OK) == 0;
}

static bool has_rdma_device(const char *interface, const char *device)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/sys/class/net/%s/device/infiniband/%s", interface, device);
    return access(path, F_OK) == 0;
}

/* A card goes by its device's name (mlx5_0, cxi0) and by its network interface's (ib0, hsn0). */
static bool is_named(const struct fi_info *info, const char *name)
{
    const char *domain = info->domain_attr->name;
    const char *rest = text_after(domain, name);
    if (rest && (rest[0] == '\0' || strcmp(rest, "-rdm") == 0)) /* as efa has it */
        return true;
    if (if_nametoindex(domain))
        return has_rdma_device(domain, name);
    return is_ip(info) ? has_address_of(info, name)
                       : pci_of(info) && is_card_of(pci_of(info), name);
}

/* Takes the next name of a list. */
static bool take_name(const char **list, struct words *name)
{
    *list += strspn(*list, ", \t");
    size_t length = strcspn(*list, ", \t");
    snprintf(name->text, sizeof name->text, "%.*s", (int)length, *list);
    *list += length;
    return length > 0;
}

/* UCX's users add the port, as in mlx5_0:1. */
static bool is_named_with_port(const struct fi_info *info, struct words name)
{
    if (is_named(info, name.text))
        return true;
    char *port = strrchr(name.text, ':');
    if (port)
        *port = '\0';
    return port && is_named(info, name.text);
}

static bool is_automatic(const struct ofi_request *request)
{
    return strcmp(request->interface, "auto") == 0;
}

/* Its place in the interface option; or -1. */
static int place_of(const struct fi_info *info, const struct ofi_request *request)
{
    const char *list = request->interface;
    struct words name;
    for (int place = 0; !is_automatic(request) && take_name(&list, &name); place++)
        if (is_named_with_port(info, name))
            return place;
    return is_automatic(request) ? 0 : -1;
}

int nics_check_names(const struct fi_info *const *nics, size_t count,
                     const struct ofi_request *request, parcel_error *error)
{
    const char *list = request->interface;
    for (struct words name; !is_automatic(request) && take_name(&list, &name);) {
        size_t index = 0;
        while (index < count && !is_named_with_port(nics[index], name))
            index++;
        if (index == count)
            return fail(error, PARCEL_EFABRIC,
                        "provider %s has the interface %s, but not \"%s\": see parcel-info",
                        nics[0]->fabric_attr->prov_name, nics[0]->domain_attr->name, name.text);
    }
    return 0;
}

/* ---- Ranking ---- */

/* Among one NIC's entries the first wins a tie, since cxi lists lesser variants after it. */
size_t nics_consider(const struct fi_info *nics[OFI_MAX_NICS], size_t count,
                     const struct fi_info *info, const struct ofi_request *request)
{
    size_t index = 0;
    while (index < count && strcmp(nics[index]->domain_attr->name, info->domain_attr->name) != 0)
        index++;
    if (index == OFI_MAX_NICS || place_of(info, request) < 0)
        return count;
    if (index == count || merit_of_address(info, request) > merit_of_address(nics[index], request))
        nics[index] = info;
    return count + (index == count);
}

static bool is_hardware(const struct fi_info *info)
{
    return ofi_profile_for(info->fabric_attr->prov_name)->is_hardware;
}

/* A host's IP interfaces lead to different networks. A fabric's NICs, or those that the user has
 * listed, are taken to lead to the same peers. The address counts first, then the speed, and then
 * the nearness. */
static int64_t merit_of(const struct fi_info *info, const struct ofi_request *request)
{
    const int64_t top_speed = INT64_C(1) << 50;
    const struct fi_pci_attr *pci = pci_of(info);
    int64_t merit = merit_of_address(info, request);
    if (is_hardware(info) || !is_automatic(request))
        merit = merit > REACHES_LINK;
    merit *= top_speed + 1;
    if (is_hardware(info) && is_automatic(request) && info->nic && info->nic->link_attr)
        merit += (int64_t)min_u64(info->nic->link_attr->speed, (uint64_t)top_speed);
    merit *= OFI_NEAREST + 1;
    if (pci)
        merit += request->nearness(request->nearness_arg, pci->domain_id, pci->bus_id,
                                   pci->device_id, pci->function_id);
    return merit;
}

static bool comes_before(const struct fi_info *a, const struct fi_info *b,
                         const struct ofi_request *request)
{
    int order = place_of(a, request) - place_of(b, request);
    return (order ? order : strverscmp(a->domain_attr->name, b->domain_attr->name)) < 0;
}

size_t nics_keep_best(const struct fi_info **nics, size_t count, const struct ofi_request *request)
{
    const struct fi_info *best = nics[0];
    for (size_t i = 1; i < count; i++)
        if (merit_of(nics[i], request) > merit_of(best, request))
            best = nics[i];
    bool keeps_equals = is_hardware(best) || !is_automatic(request);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        const struct fi_info *nic = nics[i];
        if (nic != best &&
            (!keeps_equals || nic_address(nic).any.sa_family != nic_address(best).any.sa_family ||
             merit_of(nic, request) != merit_of(best, request)))
            continue;
        size_t place = kept++;
        for (; place > 0 && comes_before(nic, nics[place - 1], request); place--)
            nics[place] = nics[place - 1];
        nics[place] = nic;
    }
    return kept;
}
