"""Files that must load, and those that must be refused by name."""

import gzip
import pickle
import socket
import subprocess
import sys

import libsbml
import pytest

import isocline as iso
from isocline.sbml import InvalidSBML, UnsupportedSBML, screening

from .models import DECAY, created, event, fill, loaded, model, text

PLAIN = text(**DECAY, initial={"B": "A / 4"}).replace("<model", '<model name="Glykolyse α→β"')


def is_plain(own):
    return own.species == {"A": 3, "B": 0.75} and own.parameters == {"k": 0.5}


@pytest.mark.parametrize(
    "name, content",
    [
        ("marked.xml", PLAIN.encode("utf-8-sig")),
        ("windows.xml", PLAIN.replace("\n", "\r\n").encode()),
        ("packed.xml.gz", gzip.compress(PLAIN.encode("utf-8-sig"))),
        ("模型 ü.sbml", PLAIN.encode()),
        ("undeclared.xml", PLAIN.partition("\n")[2].encode()),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_file_as_editors_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert is_plain(iso.sbml.load(tmp_path / name)) and is_plain(
        iso.sbml.load(f"{tmp_path}/{name}")
    )


def test_a_pickle_needs_no_file():
    own = pickle.loads(pickle.dumps(loaded(PLAIN).with_parameters({"A": 8})))
    assert own.species == {"A": 8, "B": 2} and "species: 2" in repr(own)


@pytest.mark.parametrize("skipped", [0, 1])
def test_an_invalid_file_gets_the_message_of_libsbml_and_its_line(skipped):
    lines = PLAIN.replace('species="B"', 'species="Z"').splitlines()[skipped:]
    line = 1 + next(i for i, own in enumerate(lines) if '"Z"' in own)
    with pytest.raises(InvalidSBML, match=f"line {line}: .*'species' attribute.*'Z'"):
        loaded("\n".join(lines))


@pytest.mark.parametrize(
    "content, message",
    [
        (PLAIN.replace("</listOfSpecies>", ""), r"well-formed.*line \d+"),
        ("", "well-formed"),
        ("<html/>", "not valid SBML"),
        (PLAIN[: PLAIN.index("<model")] + "</sbml>", "no model"),
        (text(functions={"f": "lambda(x, f(x))"}, rules={"y": "f(1)"}), "refers to itself"),
        (text(rules={"x": "y", "y": "x"}), "ircular"),
        (text(rules={"x": "__import__(1)"}), "__import__"),
        (text(parameters={"x": 1}, algebraic=["x - 2"]), "overdetermined"),
    ],
    ids=range(8),
)
def test_what_is_not_a_valid_model(content, message):
    with pytest.raises(InvalidSBML, match=message):
        loaded(content)


@pytest.mark.parametrize("count", [100, 101])
def test_errors_are_found_among_few_rules_and_many(count):
    chain = {f"r{i + 1}": f"r{i}" for i in range(count - 1)}
    for parts, message in [
        (dict(rules=chain | {"r0": "r2"}), "r1"),
        (dict(rules=chain | {"r0": "absent"}), r"line \d+.*'absent'"),
        (DECAY | dict(rules=chain | {"r0": 1}, rates={"A": 1}), r"line \d+.*'A'"),
    ]:
        with pytest.raises(InvalidSBML, match=message):
            model(**parts)


def test_what_is_not_a_file_of_text(tmp_path):
    for name, content in ("a.xml", PLAIN.encode("utf-16")), ("a.xml.gz", PLAIN.encode()):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InvalidSBML, match="UTF-8"):
            iso.sbml.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        iso.sbml.load(tmp_path / "absent.xml")
    with pytest.raises(TypeError, match="`path`"):
        iso.sbml.load(3)


def with_package(name, required, version=1, content=PLAIN):
    space = f"http://www.sbml.org/sbml/level3/version1/{name}/version{version}"
    return content.replace("<sbml ", f'<sbml xmlns:{name}="{space}" {name}:required="{required}" ')


OBJECTIVE = """<fbc:listOfObjectives fbc:activeObjective="o">
<fbc:objective fbc:id="o" fbc:type="maximize"><fbc:listOfFluxObjectives>
<fbc:fluxObjective fbc:reaction="R" fbc:coefficient="1"/>
</fbc:listOfFluxObjectives></fbc:objective></fbc:listOfObjectives></model>"""
CHARGED = with_package("fbc", "false", 2).replace("<model", '<model fbc:strict="false"')
COUNTERS = dict(parameters={"x": 0, "y": 0}, rates={"x": 1})
RIVALS = [event("time > 1", priority=1, y=value) for value in (1, 2)]


@pytest.mark.parametrize(
    "content, feature",
    [
        (text((3, 1), lambda m: m.getReaction(0).setFast(True), **DECAY), "`R` is a fast reaction"),
        (text(**COUNTERS, events=RIVALS), "random event order"),
        (CHARGED.replace("</model>", OBJECTIVE), "flux balance"),
        (with_package("qual", "true"), "`qual`"),
        (with_package("distrib", "true"), "`distrib`"),
        (with_package("unheard", "true"), "`unheard`"),
        (text((1, 2), **DECAY), "Level 1"),
        (text(**COUNTERS, events=[event("delay(x, 1) > 1", y=1)]), "`delay`.*within an event"),
        (text(parameters={"x": 0}, rates={"x": "floor(delay(x, 1))"}), "`delay`.*condition"),
        (text(parameters={"x": 0}, rates={"x": "delay(x, delay(x, 1))"}), "itself delayed"),
        (text(algebraic=["x + y - 1"], unknowns="xy"), r"underdetermined.*'x', 'y'"),
        (
            text(**COUNTERS, algebraic=["z^3 - 8"], unknowns="z", initial={"x": "z"}),
            "initial value of `x` depends on `z`",
        ),
    ],
    ids=range(12),
)
def test_what_is_not_supported_is_refused_by_name(content, feature):
    with pytest.raises(UnsupportedSBML, match=feature):
        loaded(content)


def test_packages_that_leave_the_equations_alone():
    assert is_plain(loaded(CHARGED)) and is_plain(loaded(with_package("layout", "false")))


def test_a_reaction_with_no_rate_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="`R` has no kinetic law"):
        model(**DECAY, edit=lambda own: own.getReaction(0).unsetKineticLaw())


def with_formula(mathml):
    return text(parameters={"a": 1}, rules={"b": "a"}).replace("<ci> a </ci>", mathml)


def negated(count):
    return with_formula("<apply><minus/>" * count + "<ci>a</ci>" + "</apply>" * count)


def summed(count):
    return with_formula("<apply><plus/>" + "<ci>a</ci>" * count + "</apply>")


@pytest.mark.parametrize("nested", [negated, summed])
def test_formulas_on_both_sides_of_the_limit_on_depth(nested):
    assert loaded(nested(screening.DEEPEST - 20)).parameters == {"a": 1}
    for count in screening.DEEPEST + 1, 50_000:  # the second would crash libSBML
        with pytest.raises(InvalidSBML, match="more than 2,000 deep"):
            loaded(nested(count))


@pytest.mark.parametrize("call", ["{0}(x) * {0}(x)", "{0}({0}(x))"])
def test_functions_that_double_at_each_level(call):
    def levels(count):
        functions = {f"f{i + 1}": f"lambda(x, {call.format(f'f{i}')})" for i in range(count)}
        functions = {"f0": "lambda(x, x + x)"} | functions
        return text(functions=functions, species={"A": 0}, initial={"A": f"f{count}(1)"})

    assert loaded(levels(3)).species == {"A": 256}
    with pytest.raises(InvalidSBML, match="which is the limit"):
        loaded(levels(60))


def test_an_entity_is_not_read_from_another_file(tmp_path):
    (tmp_path / "number").write_text("7")
    declaration = f'<!DOCTYPE sbml [<!ENTITY e SYSTEM "{(tmp_path / "number").as_uri()}">]><sbml '
    with pytest.raises(InvalidSBML, match="entity"):
        loaded(with_formula("<cn>&e;</cn>").replace("<sbml ", declaration))


def composed(source=None):
    """Two copies of the decay, in one of which the outer model replaces the rate."""
    document = libsbml.SBMLDocument(libsbml.SBMLNamespaces(3, 2, "comp", 1))
    document.setPackageRequired("comp", True)
    if source:
        created(
            document.getPlugin("comp").createExternalModelDefinition(), Id="part", Source=source
        )
    else:
        fill(created(document.getPlugin("comp").createModelDefinition(), Id="part"), **DECAY)
    outer = document.createModel()
    fill(outer, parameters={"fast": 4})
    for name in "one", "two":
        created(outer.getPlugin("comp").createSubmodel(), Id=name, ModelRef="part")
    replaced = outer.getParameter("fast").getPlugin("comp").createReplacedElement()
    created(replaced, SubmodelRef="two", IdRef="k")
    return libsbml.writeSBMLToString(document)


@pytest.mark.parametrize("source", [None, "part.xml"])
def test_submodels_are_flattened(tmp_path, source):
    (folder := tmp_path / "größer").mkdir()
    (folder / "part.xml").write_text(text(**DECAY))
    (folder / "whole.xml").write_text(composed(source))
    whole = iso.sbml.load(folder / "whole.xml")
    (folder / "part.xml").unlink()
    for own in whole, pickle.loads(pickle.dumps(whole)):
        slopes = own.term.vf(0.0, own.y0, None)
        assert slopes == {"one__A": -1.5, "one__B": 3, "two__A": -12, "two__B": 24}


def test_an_external_model_is_screened_too(tmp_path):
    (tmp_path / "whole.xml").write_text(composed("part.xml"))
    with pytest.raises(InvalidSBML, match="part.xml, which is missing"):
        iso.sbml.load(tmp_path / "whole.xml")
    (tmp_path / "part.xml").write_text(negated(50_000))
    with pytest.raises(InvalidSBML, match="part.xml nests"):
        iso.sbml.load(tmp_path / "whole.xml")


def test_an_external_model_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(UnsupportedSBML, match="nothing is fetched"):
            loaded(composed(f"http://127.0.0.1:{server.getsockname()[1]}/part.xml"))
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.thorough
def test_without_the_extra_isocline_imports_and_says_what_to_install():
    program = "import sys; sys.modules['libsbml'] = None; import isocline; isocline.sbml.load('a')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[sbml]"' in result.stderr.splitlines()[-1]
