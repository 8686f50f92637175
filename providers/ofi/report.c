/* The providers' part of parcel-info. */
#include "base/text.h"
#include "ofi/setup.h"

#include <string.h>

static bool is_candidate(const char *asked, const char *provider)
{
    for (const char *const *name = ofi_candidates_for(asked); name && *name; name++)
        if (strcmp(*name, provider) == 0)
            return true;
    return false;
}

static const char *verdict_on(const char *provider, const struct fi_info *chosen,
                              const struct ofi_request *request)
{
    if (chosen && strcmp(provider, chosen->fabric_attr->prov_name) == 0)
        return "chosen";
    if (strcmp(request->provider, "auto") != 0 && !is_candidate(request->provider, provider))
        return "not the one that the provider option names";
    if (is_candidate("auto", provider))
        return chosen ? "a faster one is available" : "it lacks the interface asked for";
    return ofi_profile_for(provider)->verdict;
}

/* The first entry of a provider's that is on `domain`, or on any for NULL. NULL if there is none.
 */
static const struct fi_info *find(const struct fi_info *list, const char *provider,
                                  const char *domain)
{
    while (list && (strcmp(list->fabric_attr->prov_name, provider) != 0 ||
                    (domain && strcmp(list->domain_attr->name, domain) != 0)))
        list = list->next;
    return list;
}

static void report_usable(const struct fi_info *first, const char *verdict,
                          const struct ofi_request *request, FILE *out)
{
    const char *provider = first->fabric_attr->prov_name;
    struct link_traits traits = ofi_traits(first, request);
    size_t largest = first->ep_attr->max_msg_size;
    fprintf(out, "  %s: %s\n      interfaces:", provider, verdict);
    for (const struct fi_info *info = first; info; info = info->next)
        if (find(first, provider, info->domain_attr->name) == info)
            fprintf(out, " %s", info->domain_attr->name);
    fprintf(out, "\n      inject %s, packet %s, read %s, largest message %s, %zu iovs%s\n",
            text_of_size(traits.inject_size).text, text_of_size(traits.packet_size).text,
            text_of_size(traits.read_size).text,
            largest >> 62 ? "unlimited" : text_of_size(largest).text, first->tx_attr->iov_limit,
            traits.mrs_lock_pages ? ", pins memory" : "");
}

static void report_unusable(const struct fi_info *usable, FILE *out)
{
    struct fi_info *installed = ofi_getinfo(FI_PROV_ATTR_ONLY, NULL);
    for (const struct fi_info *info = installed; info; info = info->next) {
        const char *name = info->fabric_attr->prov_name;
        bool is_layer = strncmp(name, "ofi_", 4) == 0 || strncmp(name, "off_", 4) == 0;
        if (!is_layer && !ofi_has_core_provider(usable, name))
            fprintf(out, "  %s: unusable: %s\n", name, ofi_why_unusable(name));
    }
    ofi_library.freeinfo(installed);
}

void ofi_report(const struct ofi_request *request, FILE *out)
{
    struct ofi_choice choice = {0};
    const struct fi_info *chosen = NULL;
    struct ofi_description description;
    parcel_error error;
    if (ofi_library_enter(request->provider, request->peers, &error) < 0) {
        fprintf(out, "  %s\n", error.text);
        return;
    }
    if (ofi_choose(request, &choice, &error) == 0) {
        chosen = choice.nics[0];
        ofi_describe(choice.nics, choice.count, &description);
        fprintf(out, "  provider=%s chooses %s\n", request->provider, description.summary);
    } else {
        fprintf(out, "  %s\n", error.text);
    }
    struct fi_info *usable = ofi_query_all();
    for (const struct fi_info *info = usable; info; info = info->next)
        if (find(usable, info->fabric_attr->prov_name, NULL) == info)
            report_usable(info, verdict_on(info->fabric_attr->prov_name, chosen, request), request,
                          out);
    report_unusable(usable, out);
    ofi_library.freeinfo(usable);
    ofi_library.freeinfo(choice.list);
    ofi_library_leave();
}
