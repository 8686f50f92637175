/* The choice among a described machine's NICs. */
#include "base/error.h"
#include "ofi/setup.h"

#include <criterion/criterion.h>

struct card {
    const char *name;
    unsigned gigabits;
    uint8_t bus; /* those from 0x80 are near us */
    const char *address;
};

static int nearness(void *arg, unsigned domain, unsigned bus, unsigned device, unsigned function)
{
    (void)arg, (void)domain, (void)device, (void)function;
    return bus >= 0x80 ? 100 : 0;
}

static const struct card cards[] = {
    {"mlx5_0", 25, 0x81, "10.0.0.1:0"}, /* on the management network, with the store */
    {"mlx5_1", 200, 0x01, "10.1.0.1:0"},    {"mlx5_10", 200, 0x82, "10.2.0.1:0"},
    {"mlx5_2", 200, 0x83, "[fd00::1]:0"},   {"mlx5_2", 200, 0x83, "10.3.0.1:0"},
    {"mlx5_3", 200, 0x84, "[fe80::1%1]:0"},
};

static const char *chosen(const char *provider, const char *interface)
{
    static parcel_error names;
    struct {
        struct fi_info info;
        struct fi_domain_attr domain;
        struct fid_nic nic;
        struct fi_link_attr link;
        struct fi_bus_attr bus;
        union net_address address;
    } entries[count_of(cards)] = {0};
    struct fi_fabric_attr fabric = {.prov_name = without_const(provider)};
    struct ofi_request request = {
        .interface = interface, .address = &entries[0].address.any, .nearness = nearness};
    const struct fi_info *nics[OFI_MAX_NICS];
    size_t count = 0;
    for (size_t i = 0; i < count_of(cards); i++) {
        cr_assert_eq(net_parse(cards[i].address, &entries[i].address, NULL), 0);
        entries[i].domain.name = without_const(cards[i].name);
        entries[i].bus = (struct fi_bus_attr){FI_BUS_PCI, .attr.pci.bus_id = cards[i].bus};
        entries[i].link.speed = (size_t)cards[i].gigabits * 1000000000;
        entries[i].nic =
            (struct fid_nic){.bus_attr = &entries[i].bus, .link_attr = &entries[i].link};
        entries[i].info = (struct fi_info){.addr_format = FI_SOCKADDR,
                                           .src_addr = &entries[i].address,
                                           .src_addrlen = sizeof entries[i].address,
                                           .domain_attr = &entries[i].domain,
                                           .fabric_attr = &fabric,
                                           .nic = &entries[i].nic};
        count = nics_consider(nics, count, &entries[i].info, &request);
    }
    count = nics_keep_best(nics, count, &request);
    names.text[0] = '\0';
    for (size_t i = 0; i < count; i++)
        error_append(&names, "%s ", nics[i]->domain_attr->name);
    return names.text;
}

Test(nics, fastest_and_nearest_win_over_the_stores_address)
{
    cr_assert_str_eq(chosen("verbs;ofi_rxm", "auto"), "mlx5_2 mlx5_10 ");
}

Test(nics, list_gives_the_candidates_and_their_order)
{
    cr_assert_str_eq(chosen("verbs;ofi_rxm", "mlx5_10:1, MLX5_1 mlx5_0"), "mlx5_10 mlx5_0 ");
    cr_assert_str_eq(chosen("verbs;ofi_rxm", "mlx5_1"), "mlx5_1 ");
}

Test(nics, tcp_keeps_to_the_network_that_leads_to_its_peers)
{
    cr_assert_str_eq(chosen("tcp", "auto"), "mlx5_0 ");
}
