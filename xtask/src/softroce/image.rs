//! The guests' kernel and initial file system, made from the distribution's kernel package.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{folders, interrupt, process};

const INIT: &str = include_str!("init.sh");

const MODULES: &str =
    "virtio_pci virtio_net 9pnet_virtio 9p overlay sch_netem crc32_generic rdma_rxe rdma_ucm";

/// Packages that depend on a current kernel, best first: Debian 12's newer one, Debian's, Ubuntu's.
const KERNELS: [&str; 3] = ["linux-image-6.12-amd64", "linux-image-amd64", "linux-image-generic"];

pub struct Image {
    folder: PathBuf,
}

impl Image {
    pub fn kernel(&self) -> PathBuf {
        self.folder.join("vmlinuz")
    }

    pub fn initrd(&self) -> PathBuf {
        self.folder.join("initrd")
    }

    pub fn cached() -> Result<Option<Self>> {
        let folder = location()?;
        Ok(folder.is_dir().then_some(Self { folder }))
    }

    /// The cached image, made first if there is none.
    pub fn get() -> Result<Self> {
        if let Some(image) = Self::cached()? {
            return Ok(image);
        }
        let (cache, folder) = (folders::cache()?, location()?);
        eprintln!("Making the guest image in {}", folder.display());
        let _deferred = interrupt::defer();
        fs::create_dir_all(&cache).with_context(|| format!("creating {}", cache.display()))?;
        let work = tempfile::Builder::new().prefix("unfinished-").tempdir_in(&cache)?;
        let image = Self { folder: work.path().join("image") };
        image.make(work.path()).context("making the guest image")?;
        // The image appears whole or not at all. If another run was quicker, its image will do.
        fs::rename(&image.folder, &folder)
            .or_else(|e| if folder.is_dir() { Ok(()) } else { Err(e) })?;
        Ok(Self { folder })
    }

    /// The packages that hold a kernel and its modules.
    pub fn kernel_packages() -> Result<Vec<String>> {
        let mut packages = KERNELS
            .iter()
            .map(|name| kernel_dependencies(name))
            .find(|p| !p.is_empty())
            .context("apt knows no kernel package; run `cargo xtask setup`")?;
        // Ubuntu keeps the modules one level further down.
        packages.extend(packages.clone().iter().flat_map(|name| kernel_dependencies(name)));
        packages.sort();
        packages.dedup();
        Ok(packages)
    }

    fn make(&self, work: &Path) -> Result<()> {
        let (unpacked, root) = (work.join("kernel"), work.join("root"));
        let release = unpack_kernel(work, &unpacked)?;
        for folder in [&self.folder, &root.join("bin"), &root.join("modules")] {
            fs::create_dir_all(folder)?;
        }
        copy_modules(&unpacked, &release, &root.join("modules"))?;
        fs::copy("/bin/busybox", root.join("bin/busybox")).context("copying /bin/busybox")?;
        let is_static = !Command::new("ldd").arg("/bin/busybox").output()?.status.success();
        ensure!(is_static, "/bin/busybox needs shared libraries; install busybox-static");
        fs::write(root.join("init"), INIT)?;
        fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;

        let mut pack = Command::new("sh");
        pack.current_dir(&root).args(["-c", "find . | cpio --create --format=newc --quiet"]);
        process::read(pack.stdout(fs::File::create(self.initrd())?))?;
        fs::copy(unpacked.join(format!("boot/vmlinuz-{release}")), self.kernel())?;
        Ok(())
    }
}

/// Named after the recipe, so that checkouts with different ones share a cache in peace.
fn location() -> Result<PathBuf> {
    let mut recipe = DefaultHasher::new();
    (INIT, MODULES, KERNELS).hash(&mut recipe);
    Ok(folders::cache()?.join(format!("softroce-{:016x}", recipe.finish())))
}

fn kernel_dependencies(package: &str) -> Vec<String> {
    let output = Command::new("apt-cache").env("LC_ALL", "C").args(["depends", package]).output();
    let listing = output.map(|output| output.stdout).unwrap_or_default();
    let listing = String::from_utf8_lossy(&listing);
    let names = listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    let kinds = ["linux-image-", "linux-modules-", "linux-binary-"];
    names.filter(|name| kinds.iter().any(|kind| name.starts_with(kind))).map(Into::into).collect()
}

/// Downloads and unpacks the kernel, without installing it. Returns its release.
fn unpack_kernel(downloads: &Path, unpacked: &Path) -> Result<String> {
    let mut download = Command::new("apt-get");
    // apt's own user can't write to a private folder.
    download.current_dir(downloads).args(["-qq", "-o", "APT::Sandbox::User=root", "download"]);
    process::read(download.args(Image::kernel_packages()?))?;
    for file in fs::read_dir(downloads)?.collect::<Result<Vec<_>, _>>()? {
        process::read(Command::new("dpkg-deb").arg("--extract").arg(file.path()).arg(unpacked))?;
    }
    if !unpacked.join("lib").exists() {
        symlink("usr/lib", unpacked.join("lib"))?;
    }
    let modules = fs::read_dir(unpacked.join("lib/modules"))?.next();
    Ok(modules.context("the kernel has no modules")??.file_name().to_string_lossy().into_owned())
}

/// Copies [`MODULES`] and what they need, uncompressed, and lists them in the order to load them.
fn copy_modules(unpacked: &Path, release: &str, folder: &Path) -> Result<()> {
    process::read(Command::new("/sbin/depmod").arg("-b").arg(unpacked).arg(release))?;
    let mut modprobe = Command::new("/sbin/modprobe");
    modprobe.arg("-d").arg(unpacked).args([
        "-C",
        "/dev/null",
        "-S",
        release,
        "--show-depends",
        "-a",
    ]);
    let listing = process::read(modprobe.args(MODULES.split(' ')))?;

    let mut order = String::new();
    for line in listing.lines().filter_map(|line| line.strip_prefix("insmod ")) {
        let source = Path::new(line.trim_end());
        let name = format!("{}.ko", source.file_prefix().unwrap_or_default().display());
        if folder.join(&name).exists() {
            continue;
        }
        let is_zstd = source.extension().is_some_and(|extension| extension == "zst");
        let mut unpack = Command::new(if is_zstd { "zstd" } else { "xz" });
        process::read(
            unpack.arg("-dcf").arg(source).stdout(fs::File::create(folder.join(&name))?),
        )?;
        order += &format!("{name}\n");
    }
    Ok(fs::write(folder.join("order"), order)?)
}
