"""The recipe for Spack 1.0 and later. Copy it to packages/libparcel in a repository of your own,
and run `spack dev-build libparcel@0.2.0` in libparcel's source tree."""

from typing import List  # Spack runs on Python 3.6 too

from spack.package import depends_on, license, variant, version  # type: ignore[import]
from spack_repo.builtin.build_systems.meson import MesonPackage  # type: ignore[import]


class Libparcel(MesonPackage):  # type: ignore[misc]
    """Active messages with zero-copy chunks for HPC runtimes, over libfabric."""

    license("BSD-3-Clause")

    version("0.2.0")

    variant("openssl", default=True, description="Allow encrypt=on")
    variant("pmix", default=True, description="Start under launchers that speak PMIx")

    depends_on("c", type="build")
    depends_on("meson@1.0:", type="build")
    depends_on("hwloc@2.1:")
    depends_on("libfabric@1.17:")
    depends_on("openssl@1.1.1:", when="+openssl")
    depends_on("pmix", when="+pmix")

    def meson_args(self) -> List[str]:
        return ["-Dtests=disabled", "-Dmpi=disabled"] + [
            f"-D{name}={'enabled' if self.spec.satisfies('+' + name) else 'disabled'}"
            for name in ("openssl", "pmix")
        ]
