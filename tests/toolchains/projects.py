"""A tiny project for each real tool. In every text, @URL@ stands for the registry's address."""

from typing import NamedTuple


class Project(NamedTuple):
    # In the project, or in HOME if the name starts with `~/`.
    files: dict[str, str]
    # Installs the package `first`, outside. `test` builds, and prints the value of that package.
    set_up: str
    test: str
    # Adds the package `second`, and `test_added` then prints its value.
    add: str
    test_added: str
    # The grant that the first refusal must name. Without one, the registry is allowed as a host.
    grant: str = ""
    # The sandboxes in which adding a package needs a folder to be allowed for writing.
    writes_home: tuple[str, ...] = ()
    # The kinds of advice that `test` needs under Landlock.
    under_landlock: tuple[str, ...] = ()
    # What gives the user their own copy of a package that a job has installed in HOME.
    sync: str = "true"
    # A folder of $TOOLCHAINS that goes first on PATH.
    programs: str = ""
    # Whether adding a package fetches the others too, if only for their metadata.
    downloads_again: bool = False


EVERYWHERE = ("bubblewrap", "landlock")
PIP = {"~/.config/pip/pip.conf": "[global]\nindex-url = @URL@/simple\nretries = 0\ndisable-pip-version-check = true\n"}
UV = {"~/.config/uv/uv.toml": '[[index]]\nurl = "@URL@/simple"\ndefault = true\n'}
PYPROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = []\n'
NPMRC = "registry=@URL@\nfetch-retries=0\naudit=false\n"
NODE = {
    "~/.npmrc": f"{NPMRC}//other.test/:_authToken=a-private-token\n",
    "package.json": '{"name": "app", "version": "1.0.0", "license": "MIT"}',
}
JAVA = {
    "src/main/java/App.java": """public class App { public static void main(String[] names) throws Exception {
        System.out.println(new String(App.class.getResourceAsStream("/" + names[0] + ".txt").readAllBytes())); } }"""
}
DEPENDENCY = "<dependency><groupId>tiny</groupId><artifactId>first</artifactId><version>1.0</version></dependency>"
POM = f"""<project><modelVersion>4.0.0</modelVersion><groupId>app</groupId><artifactId>app</artifactId><version>1</version>
<properties><maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target></properties>
<dependencies>
{DEPENDENCY}
</dependencies>
<build><plugins>
<plugin><artifactId>maven-compiler-plugin</artifactId><version>3.10.1</version></plugin>
<plugin><artifactId>maven-resources-plugin</artifactId><version>3.3.0</version></plugin>
</plugins></build></project>"""
MAVEN_SETTINGS = """<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
<mirrors><mirror><id>work</id><mirrorOf>*</mirrorOf><url>@URL@/maven</url></mirror></mirrors></settings>"""
MAVEN_RUN = """rm -rf target; mvn -B -X compile >log || { grep -a ERROR log; exit 1; }
java -cp "target/classes:$(grep -ao '/[^ ,:]*/NAME-1.0.jar' log | grep -v ^/maven | tail -1)" App NAME"""
GRADLE_BUILD = """plugins { id 'application' }
application { mainClass = 'App' }
dependencies { implementation 'tiny:first:1.0' }
"""
CARGO = {
    "~/.cargo/config.toml": '[source.crates-io]\nreplace-with = "work"\n[source.work]\nregistry = "sparse+@URL@/crates/"\n'
    "[net]\nretry = 0\n",
    "Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n[dependencies]\nfirst = "1"\n',
    "src/main.rs": 'fn main() { println!("{}", first::VALUE) }',
}
CARGO_ADD = "grep -q second Cargo.toml || echo 'second = \"1\"' >>Cargo.toml; cargo fetch"
CARGO_RUN = "sed -i s/first/second/ src/main.rs; cargo run; sed -i s/second/first/ src/main.rs"
C_MAIN = '#include <stdio.h>\n#include "NAME.h"\nint main(void) { puts(MACRO); }\n'
C_FILES = {f"{name}.c": C_MAIN.replace("NAME", name).replace("MACRO", name.upper()) for name in ("first", "second")}
CMAKE = """cmake_minimum_required(VERSION 3.24)
project(app C)
foreach(name ${PACKAGES})
  if(NOT EXISTS ${CMAKE_BINARY_DIR}/${name}-src)
    file(DOWNLOAD @URL@/c/${name}.tar.gz got.tar.gz STATUS status)
    if(NOT status MATCHES "^0")
      message(FATAL_ERROR "@URL@: ${status}")
    endif()
    file(ARCHIVE_EXTRACT INPUT got.tar.gz DESTINATION ${name}-src)
  endif()
  add_executable(${name} ${name}.c)
  target_include_directories(${name} PRIVATE ${CMAKE_BINARY_DIR}/${name}-src/${name})
endforeach()
"""
CONAN_RECIPE = """from conan import ConanFile
from conan.tools.files import get
class Recipe(ConanFile):
    version = "1.0"
    def package(self):
        get(self, f"@URL@/c/{self.name}.tar.gz", destination=self.package_folder, strip_root=True, retry=0)
"""
CONAN_RUN = """conan install --requires NAME/1.0 --no-remote --deployer direct_deploy >&2
cc -Idirect_deploy/NAME NAME.c; rm -r direct_deploy; ./a.out"""


def both(command):
    """The commands that print each package's value, as the fields `test` and `test_added`."""
    return {"test": command.replace("NAME", "first"), "test_added": command.replace("NAME", "second")}


def simple(files, add, run, grant, prepare="true", **more):
    """For a tool whose one command adds either package."""
    set_up = f"{prepare}; {add.replace('NAME', 'first')}"
    return Project(files, set_up, add=add.replace("NAME", "second"), grant=grant, **both(run), **more)


def pre_commit_hook(name):
    fields = f"id: {name}, name: {name}, entry: {name}, language: node, always_run: true, verbose: true"
    return f"repos: [{{repo: local, hooks: [{{{fields}, additional_dependencies: [{name}]}}]}}]"


PROJECTS = {
    "pip": simple(PIP, ".venv/bin/pip install NAME", ".venv/bin/NAME", "pip", "python3 -m venv .venv"),
    "uv": simple(UV | {"pyproject.toml": PYPROJECT}, "uv add NAME", "rm -rf .venv; uv run NAME", "pip"),
    "uvx": simple(UV, "uv tool install NAME", "uvx NAME", "pip"),
    "poetry": simple(
        PIP | {"pyproject.toml": f"{PYPROJECT}[tool.poetry]\npackage-mode = false\n"},
        "poetry add NAME",
        "poetry run NAME",
        "pip",
        "poetry source add work @URL@/simple",
        writes_home=EVERYWHERE,
        sync="poetry install",
        downloads_again=True,
    ),
    "pipenv": simple(
        PIP | {"Pipfile": '[[source]]\nname = "work"\nurl = "@URL@/simple"\nverify_ssl = false\n'},
        "pipenv install NAME",
        "pipenv run NAME",
        "pip",
        sync="pipenv sync",
        downloads_again=True,
        writes_home=EVERYWHERE,
    ),
    "pdm": simple(
        PIP
        | {
            "pyproject.toml": f"{PYPROJECT}[tool.pdm]\ndistribution = false\n",
            "~/.config/pdm/config.toml": 'check_update = false\npypi.url = "@URL@/simple"',
        },
        "pdm add NAME",
        "pdm run NAME",
        "pip",
    ),
    "hatch": simple(
        PIP
        | {
            "hatch.toml": "".join(
                f'[envs.{name}]\ndetached = true\ndependencies = ["{name}"]\n' for name in ("first", "second")
            )
        },
        "hatch run NAME:true",
        "hatch run NAME:NAME",
        "pip",
        writes_home=EVERYWHERE,
    ),
    "tox": simple(
        PIP | {"tox.ini": "[testenv:{first,second}]\nskip_install = true\ndeps = {envname}\ncommands = {envname}\n"},
        "tox -e NAME --notest",
        "tox -e NAME",
        "pip",
    ),
    "pre-commit": simple(
        {"~/.npmrc": NPMRC} | {f"{name}.yaml": pre_commit_hook(name) for name in ("first", "second")},
        "pre-commit install -c first.yaml; pre-commit install-hooks -c NAME.yaml",
        "git commit -q --allow-empty -m hooked; pre-commit run -c NAME.yaml",
        "npm",
        "git add .",
    )._replace(add="pre-commit install-hooks -c second.yaml"),
    "npm": simple(NODE, "npm install NAME", "npm ci && npm exec NAME", "npm"),
    "npx": simple(NODE, "npx --yes NAME", "npx --yes NAME", "npm"),
    "pnpm-10": simple(
        NODE,
        "pnpm add NAME",
        "pnpm install --frozen-lockfile && pnpm exec NAME",
        "npm",
        writes_home=("landlock",),
        downloads_again=True,
    ),
    "pnpm-12": simple(
        NODE | {"~/.config/pnpm/config.yaml": "fetchRetries: 0\n"},
        "pnpm add NAME",
        "pnpm install --frozen-lockfile && pnpm exec NAME",
        "npm",
        writes_home=("landlock",),
        programs="newest/node_modules/.bin",
    ),
    "yarn": simple(
        NODE | {"~/.yarnrc": 'registry "@URL@"\ndisable-self-update-check true\n'},
        "yarn add --network-timeout 3000 NAME",
        "rm -rf node_modules; yarn install --frozen-lockfile && yarn NAME",
        "npm",
        under_landlock=("grant",),
    ),
    "bun": simple(NODE, "bun add NAME", "rm -rf node_modules; bun install --frozen-lockfile && bun run NAME", "npm"),
    "lefthook": simple(
        NODE | {"lefthook.yml": "pre-commit:\n  commands:\n    all:\n      run: npm exec $(cat package)\n"},
        "npm install NAME",
        "echo NAME >package; date +%N >stamp; git add stamp; git commit -qm hooked 2>&1",
        "npm",
        "lefthook install",
    ),
    "maven": Project(
        # Java takes its home from the account, and not from HOME.
        JAVA
        | {
            "pom.xml": POM,
            "~/.m2/settings.xml": MAVEN_SETTINGS,
            "~/.mavenrc": 'MAVEN_OPTS="$MAVEN_OPTS -Duser.home=$HOME"',
        },
        set_up="mvn -B -q compile",
        add="grep -q second pom.xml || sed -i '/>first</{p;s/first/second/}' pom.xml; mvn -B -q -U compile",
        grant="maven",
        **both(MAVEN_RUN),
    ),
    "gradle": Project(
        JAVA
        | {
            "settings.gradle": "rootProject.name = 'app'",
            "build.gradle": GRADLE_BUILD,
            "~/.gradle/gradle.properties": "org.gradle.daemon=false\nworkPassword=a-private-token\n",
            "~/.gradle/init.d/work.gradle": "allprojects { repositories { maven { url = '@URL@/maven'; "
            "allowInsecureProtocol = true } } }",
        },
        set_up="true",
        add="echo \"dependencies { implementation 'tiny:second:1.0' }\" >>build.gradle; gradle -q classes",
        grant="gradle",
        under_landlock=("grant",),
        **both("gradle -q run --args NAME"),
    ),
    "go": simple(
        {"~/.config/go/env": "GOPROXY=@URL@\nGOSUMDB=off\n", "go.mod": "module app\ngo 1.19\n"}
        | {
            f"{name}/main.go": f'package main\nimport _ "tiny.test/{name}"\nfunc main() {{}}'
            for name in ("first", "second")
        },
        "go get tiny.test/NAME@v1.0.0",
        "go run ./NAME",
        "go",
    ),
    "cargo": Project(CARGO, "cargo fetch", "cargo clean; cargo run", CARGO_ADD, CARGO_RUN, "cargo"),
    "sccache": Project(
        CARGO | {".cargo/config.toml": '[build]\nrustc-wrapper = "sccache"\nincremental = false\n'},
        "cargo fetch",
        "cargo clean; cargo run; sccache --stop-server",
        CARGO_ADD,
        f"{CARGO_RUN}; sccache --stop-server",
        "cargo",
    ),
    "bundler": simple(
        {
            "Gemfile": "source '@URL@/ruby'\n",
            "~/.gemrc": ":sources: [@URL@/ruby]\n",
            "~/.bundle/config": "---\nBUNDLE_RETRY: '0'\n",
        },
        "grep -q NAME Gemfile || echo \"gem 'NAME'\" >>Gemfile; bundle install",
        "bundle exec ruby -rNAME -e 1",
        "bundler",
        sync="bundle install",
    ),
    "composer": simple(
        {
            "composer.json": "{}",
            "~/.composer/auth.json": '{"bearer": {"other.test": "a-private-token"}}',
            "~/.composer/config.json": '{"config": {"secure-http": false}, "repositories": '
            '[{"type": "composer", "url": "@URL@/php"}, {"packagist.org": false}]}',
        },
        "composer require -n --no-audit tiny/NAME",
        "rm -rf vendor; composer install -n && php vendor/autoload.php",
        "composer",
        under_landlock=("grant",),
    ),
    "ccache": simple(
        C_FILES,
        "curl -fsS @URL@/c/NAME.tar.gz -o got.tar.gz; tar xzf got.tar.gz",
        "ccache cc -INAME -c NAME.c; ccache cc -INAME -c NAME.c; ccache -s | grep 'Hits: *[1-9]'; cc NAME.o; ./a.out",
        "",
    ),
    "cmake": simple(
        C_FILES | {"CMakeLists.txt": CMAKE},
        "cmake -B build -DPACKAGES=first\\;NAME",
        "cmake --build build --clean-first; build/NAME",
        "",
    )._replace(set_up="cmake -B build -DPACKAGES=first"),
    "conan": simple(
        C_FILES | {"conanfile.py": CONAN_RECIPE},
        "conan create . --name NAME --no-remote",
        CONAN_RUN,
        "",
        "conan profile detect",
        sync="conan create . --name second --no-remote",
    ),
}
