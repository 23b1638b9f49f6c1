"""A loopback registry with tiny packages for every ecosystem. Each package `NAME` has a value: `NAME-value`."""

import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from harness import http_server

NAMES = ("first", "second")
# Debian keeps Maven's plugins in the layout of a repository.
MAVEN_PLUGINS = Path("/usr/share/maven-repo")


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def tarred(files, mode="w:gz"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        for name, text in files.items():
            data = text.encode() if isinstance(text, str) else text
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def _python(name, url):
    about, file = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
    files = {
        f"{name}.py": f"def main():\n    print('{name}-value')\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nGenerator: x\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    record = "".join(f"{path},,\n" for path in (*files, f"{about}/RECORD"))
    wheel = zipped(files | {f"{about}/RECORD": record})
    link = f'<!DOCTYPE html><a href="{url}/{file}#sha256={hashlib.sha256(wheel).hexdigest()}">{file}</a>'
    return {f"/simple/{name}/": link, f"/{file}": wheel}


def _node(name, url):
    manifest = {"name": name, "version": "1.0.0", "bin": {name: "index.js"}}
    code = f"#!/usr/bin/env node\nconsole.log('{name}-value')"
    tarball = tarred({"package/package.json": json.dumps(manifest), "package/index.js": code})
    dist = {"tarball": f"{url}/{name}.tgz", "shasum": hashlib.sha1(tarball).hexdigest()}
    packument = {
        "name": name,
        "dist-tags": {"latest": "1.0.0"},
        "time": {"1.0.0": "2020-01-01T00:00:00Z"},
        "versions": {"1.0.0": manifest | {"dist": dist}},
    }
    return {f"/{name}": packument, f"/{name}.tgz": tarball}


def _go(name, _):
    module = f"tiny.test/{name}"
    files = {"go.mod": f"module {module}\n", "a.go": f'package {name}\nfunc init() {{ println("{name}-value") }}'}
    return {
        f"/{module}/@v/list": "v1.0.0\n",
        f"/{module}/@v/v1.0.0.info": {"Version": "v1.0.0"},
        f"/{module}/@v/v1.0.0.mod": files["go.mod"],
        f"/{module}/@v/v1.0.0.zip": zipped({f"{module}@v1.0.0/{path}": files[path] for path in files}),
    }


def _rust(name, url):
    files = {
        "Cargo.toml": f'[package]\nname = "{name}"\nversion = "1.0.0"\n',
        "src/lib.rs": f'pub const VALUE: &str = "{name}-value";',
    }
    crate = tarred({f"{name}-1.0.0/{path}": text for path, text in files.items()})
    entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    return {
        "/crates/config.json": {"dl": f"{url}/crates/{{crate}}.crate"},
        f"/crates/{name[:2]}/{name[2:4]}/{name}": entry,
        f"/crates/{name}.crate": crate,
    }


def _java(name, _):
    ids = f"<groupId>tiny</groupId><artifactId>{name}</artifactId><version>1.0</version>"
    base = f"/maven/tiny/{name}/1.0/{name}-1.0"
    pom = f"<project><modelVersion>4.0.0</modelVersion>{ids}</project>"
    return {f"{base}.pom": pom, f"{base}.jar": zipped({f"{name}.txt": f"{name}-value"})}


def _ruby(name, _):
    def version(number):
        return f"!ruby/object:Gem::Version {{version: '{number}'}}"

    spec = f"""--- !ruby/object:Gem::Specification
name: {name}
version: {version("1.0")}
platform: ruby
authors: [Tester]
summary: tiny
date: 2020-01-01 00:00:00.000000000 Z
dependencies: []
files: [lib/{name}.rb]
require_paths: [lib]
specification_version: 4
"""
    data = tarred({f"lib/{name}.rb": f"puts '{name}-value'"})
    gem = tarred({"metadata.gz": gzip.compress(spec.encode()), "data.tar.gz": data}, mode="w")
    info = f"---\n1.0 |checksum:{hashlib.sha256(gem).hexdigest()}\n"
    return {f"/ruby/gems/{name}-1.0.gem": gem, f"/ruby/info/{name}": info}


def _php(name, url):
    package = {
        "name": f"tiny/{name}",
        "version": "1.0.0",
        "autoload": {"files": ["a.php"]},
        "dist": {"type": "tar", "url": f"{url}/php/{name}.tar.gz"},
    }
    return {
        "/php/packages.json": {"metadata-url": "/php/%package%.json"},
        f"/php/tiny/{name}.json": {"packages": {f"tiny/{name}": [package]}},
        f"/php/{name}.tar.gz": tarred({"a.php": f"<?php echo '{name}-value ';", "b.txt": ""}),
    }


def _c(name, _):
    files = {f"{name}.h": f'#define {name.upper()} "{name}-value"\n', "meson.build": f"project('{name}')\n"}
    return {f"/c/{name}.tar.gz": tarred({f"{name}/{path}": text for path, text in files.items()})}


@cache
def published(files_url):
    kinds = (_python, _node, _go, _rust, _java, _ruby, _php, _c)
    pages = {path: page for kind in kinds for name in NAMES for path, page in kind(name, files_url).items()}
    sums = (hashlib.md5(pages[f"/ruby/info/{name}"].encode()).hexdigest() for name in NAMES)
    listed = "".join(f"{name} 1.0 {digest}\n" for name, digest in zip(NAMES, sums, strict=True))
    return pages | {"/ruby/versions": f"created_at: 2020-01-01T00:00:00Z\n---\n{listed}"}


def _answer(pages, path):
    plugin = MAVEN_PLUGINS / path.removeprefix("/maven/")
    page = plugin.read_bytes() if path.startswith("/maven/") and plugin.is_file() else pages.get(path)
    if page is None:
        return 404, {}, ""
    kind = "text/html" if path.startswith("/simple/") else "application/octet-stream"
    if isinstance(page, dict):
        kind, page = "application/json", json.dumps(page)
    content = page.encode() if isinstance(page, str) else page
    headers = {"Content-Type": kind, "Cache-Control": "max-age=3600"}
    return 200, headers | {"ETag": f'"{hashlib.md5(content).hexdigest()}"'}, content


@contextmanager
def registry():
    """An index, and the separate host from which it has files downloaded."""

    def answer(request):
        # A request that comes through a proxy has the whole address.
        return _answer(published(files.url), urlsplit(request.path).path)

    with http_server(answer) as index, http_server(answer) as files:
        yield index, files
