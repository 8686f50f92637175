# Awkward hosts: limits, names, locales and namespaces.
