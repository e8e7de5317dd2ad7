"""The report page, with real key presses and clicks."""

import json
import re

import pytest
from playwright.sync_api import expect

CLASSIFIER = ("classifier.uf", "--grad")
FOR_A_TARGET = ("classifier.uf", "--dim", "batch=8", "--target", "examples/edge.toml")
SEVERAL = "fn main(x: f32[4]) { best, place = top_k(x, k=2) y = neg(place) return best, y, again = y, same = x }"
NESTED = """fn main(xs: f32[t], w: f32[]) {
  zero: f32[] = const(0.0)
  total = loop() for (sum = zero, x in xs) {
    negative = compare(x, 0.0, op=lt)
    next = if(negative) { a = mul(sum, w) return a } else { b = sin(x) return b }
    return next
  }
  return total
}"""
LAYERS = 320
LARGE = "fn main(h0: f32[n, 8]) {{ {} return h{} }}".format(
    " ".join(f"h{layer + 1} = softmax(h{layer})" for layer in range(LAYERS)), LAYERS
)


def box(page, label, graph="lowered"):
    text = page.locator("text", has_text=re.compile(f"^{re.escape(label)}$"))
    return page.locator(f"#{graph} [data-value]", has=text).first.locator("text").first


def chosen(page, graph="lowered"):
    return page.locator(f"#{graph} .chosen[data-value]:not(.far) rect").first


def part(page, title):
    return page.locator("#inspector section", has=page.get_by_role("heading", name=title))


def expect_selected(page, name):
    expect(page.locator("#inspector h2")).to_have_text(re.compile(rf"^{re.escape(name)} "))


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def search(page, words):
    press(page, "/")
    page.keyboard.type(words)


def middle(locator):
    place = locator.bounding_box()
    return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2


def lies_within(inner, outer):
    inner, outer = inner.bounding_box(), outer.bounding_box()
    sides = [("x", "width"), ("y", "height")]
    return all(outer[at] <= inner[at] and inner[at] + inner[size] <= outer[at] + outer[size] for at, size in sides)


def test_the_search_box_takes_every_key(report):
    page = report(*CLASSIFIER)
    page.locator("#search").click()
    page.keyboard.type("fw0gnp/?+- expm12")
    press(page, "Backspace", "Home", *["Delete"] * 11)
    expect(page.locator("#search")).to_have_value("expm1")
    expect(page.locator("#count")).to_have_text("1 found")
    press(page, "Enter")
    expect_selected(page, "v6")
    expect(chosen(page)).to_be_in_viewport()


def test_a_primitive_shows_its_attributes_and_leads_to_its_operands_and_users(report):
    page = report(*CLASSIFIER)
    box(page, "v0 = dot").click()
    expect(part(page, "Attributes").locator("tr")).to_contain_text(["batch[[], []]", "contract[[1], [0]]", "widefalse"])
    expect(part(page, "What dot computes")).to_contain_text("Sums products")
    expect(page.locator("#read .chosen .title")).to_have_text("gemm hidden")
    part(page, "Operands").get_by_role("button", name="w1").click()
    expect(page.locator("#inspector pre")).to_contain_text("values=[0.5, -1.0")
    page.go_back()
    part(page, "Users").get_by_role("button").click()
    expect_selected(page, "v2")


def test_a_node_of_the_model_leads_to_its_primitives_and_its_gradient(report):
    page = report(*CLASSIFIER)
    page.locator("#read .title", has_text="celu active").click()
    expect(part(page, "As read")).to_contain_text("celu(v0, alpha=1.5)")
    part(page, "its gradient").get_by_role("button").last.click()
    expect(page.locator("#inspector .facts").first).to_contain_text("gradient ofcelu active")
    expect(page.locator("#lowered .backward.chosen").first).to_be_in_viewport()


def test_counts_agree_and_the_table_leads_to_its_nodes(report, lower):
    page = report(*CLASSIFIER)
    stats = json.loads(lower(*CLASSIFIER, "--stats", "--json"))
    expect(page.locator("#read h2")).to_contain_text(f" {stats['nodes_in']} nodes")
    expect(page.locator("#lowered h2")).to_contain_text(f" {stats['nodes_out']} nodes")
    *rows, total = [row.split("\t") for row in page.locator(".operations tr:has(td)").all_inner_texts()]
    assert int(total[-1]) == sum(int(count) for _, _, count in rows) == stats["nodes_out"]
    for op, _, count in rows:
        page.locator(".operations").get_by_role("button", name=op, exact=True).click()
        expect(page.locator("#count")).to_have_text(f"1 of {count} found")
        expect(page.locator("#lowered .found:not(.far)")).to_have_count(int(count))
        expect(chosen(page)).to_be_in_viewport()
        page.get_by_role("button", name="Overview").click()


def test_results_are_told_apart_and_every_output_is_there(report):
    page = report(SEVERAL, "--no-decompose")
    box(page, "v0").click()
    expect(page.locator("#inspector .facts").first).to_contain_text("typei64[2]result2 of 2")
    expect(part(page, "Users of v0").get_by_role("button")).to_have_text(["y neg i64[2]"])
    box(page, "again").click()
    expect(page.locator("#inspector")).to_contain_text("output asy, again")
    page.get_by_text("4 outputs").click()
    page.locator("#outputs").get_by_role("button", name="same").click()
    expect_selected(page, "x")
    search(page, "again")
    press(page, "Enter")
    expect_selected(page, "y")


def test_regions_nest_and_lead_in_and_out(report):
    page = report(NESTED)
    body, _, if_false = page.locator("#lowered .region").all()
    assert lies_within(if_false, body) and lies_within(box(page, "v7 = sin"), if_false)
    box(page, "v7 = sin").click()
    expect(page.locator("#inspector")).to_contain_text("loop total each step › if v5 if false")
    page.locator("#inspector").get_by_role("button", name="loop total").click()
    part(page, "Region: each step").get_by_role("button", name="v3").click()
    expect(part(page, "Operands")).to_contain_text("slice of xs")
    search(page, "mul(")
    press(page, "Enter")
    part(page, "Operands").get_by_role("button", name="w input").click()
    expect(part(page, "Users").locator("b")).to_have_text(["total", "v5", "v6"])


def test_it_shows_what_a_target_changed(report, lower):
    page = report(*FOR_A_TARGET)
    page.locator("#changes").get_by_role("button", name="celu").click()
    expect(part(page, "Without the target").locator(".changed", has_text="expm1(")).to_have_count(1)
    expect(part(page, "For the target").locator(".changed", has_text="exp(")).to_have_count(1)
    part(page, "Without the target").get_by_role("button", name="expm1(").click()
    expect(chosen(page, "plain")).to_be_in_viewport()
    plain = json.loads(lower(*FOR_A_TARGET[:3], "--stats", "--json"))
    expect(page.locator("#plain h2")).to_contain_text(f" {plain['nodes_out']} nodes")


def test_a_target_that_changes_nothing_says_so(report):
    page = report("fn main(x: f32[4]) { y = exp(x) return y }", "--target", "examples/edge.toml")
    expect(page.locator("#changes")).to_contain_text("Nothing")
    expect(page.locator(".changed")).to_have_count(0)


def test_a_large_graph_fits_zooms_and_pans(report):
    page = report(LARGE, "--grad")
    window, sheet = page.locator("#lowered .window"), page.locator("#lowered .sheet")
    assert not lies_within(sheet, window)
    page.locator("#lowered").get_by_role("button", name="Fit all").click()
    assert lies_within(sheet, window)
    press(page, "ArrowDown")
    expect_selected(page, "h0")

    search(page, f"h{LAYERS // 2}")
    press(page, "Enter", "Escape")
    expect(chosen(page)).to_have_count(0)
    press(page, "ArrowDown")
    expect(chosen(page)).to_be_in_viewport()
    assert page.locator("#lowered .sheet > :not(.away)").count() < page.locator("#lowered .away").count() / 2

    (x, y), width = middle(chosen(page)), chosen(page).bounding_box()["width"]
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(page.locator("#lowered .percentage")).to_have_text("135%")
    assert chosen(page).bounding_box()["width"] == pytest.approx(1.35 * width, rel=0.02)
    assert middle(chosen(page)) == pytest.approx((x, y), abs=2)

    address = page.url
    page.mouse.move(x, y + 45)
    page.mouse.down()
    page.mouse.move(x - 60, y - 45, steps=3)
    page.mouse.up()
    assert middle(chosen(page)) == pytest.approx((x - 60, y - 90), abs=2) and page.url == address
    press(page, "Shift+ArrowUp")
    assert middle(chosen(page)) == pytest.approx((x - 60, y - 10), abs=2)


def test_a_dashed_box_leads_to_its_value_and_a_double_click_zooms_in(report):
    page = report(*CLASSIFIER)
    page.locator("#lowered").get_by_role("button", name="Fit all").click()
    page.locator("#lowered .frame").first.dblclick(position={"x": 3, "y": 3})
    expect(page.locator("#lowered .percentage")).to_have_text("85%")

    page = report(NESTED)
    page.locator("#lowered .far text", has_text="v3").first.click()
    expect_selected(page, "v3")
    expect(chosen(page)).to_be_in_viewport()


def test_a_long_list_is_reached_to_its_end(report):
    page = report(LARGE)
    page.locator(".operations").get_by_role("button", name="exp", exact=True).click()
    page.get_by_role("button", name=f"{LAYERS - 100} more").click()
    expect(page.locator("#matches .row")).to_have_count(200)
    press(page, "p")
    expect(page.locator("#count")).to_have_text(f"{LAYERS} of {LAYERS} found")
    expect(page.locator("#matches [aria-current]")).to_be_in_viewport()


def test_a_reload_keeps_the_selection_the_search_and_the_view(report):
    page = report(*CLASSIFIER)
    page.get_by_role("button", name="As read").click()
    search(page, "reduce")
    press(page, "Enter", "Enter", "Escape", "+", "Shift+ArrowDown")
    heading, place = page.locator("#inspector h2").inner_text(), middle(chosen(page))
    page.reload()
    expect(page.locator("#inspector h2")).to_have_text(heading)
    expect(page.locator("#search")).to_have_value("reduce")
    expect(page.locator("#read")).to_be_hidden()
    assert middle(chosen(page)) == pytest.approx(place, abs=2)

    other = page.context.new_page()
    other.goto(page.url)
    expect(chosen(other)).to_be_in_viewport()


def test_an_address_from_another_model_is_passed_over(report):
    page = report(*CLASSIFIER)
    page.goto(page.url.split("#")[0] + "#show=plain&graph=x&lowered=gone&node=length")
    page.reload()
    expect(box(page, "v0 = dot")).to_be_in_viewport()
    expect(page.locator(".chosen")).to_have_count(0)


def test_the_keyboard_alone_reaches_everything(report):
    page = report(*CLASSIFIER)
    steps = [("ArrowDown", "x"), ("ArrowDown", "v0"), ("ArrowRight", "v1"), ("ArrowDown", "v2"), ("ArrowUp", "v1")]
    for key, name in [*steps, ("ArrowLeft", "v0")]:
        press(page, key)
        expect_selected(page, name)
    press(page, "g")
    expect(page.locator("#inspector h2")).to_have_text("v0 gemm · as read")
    press(page, "Enter", "Tab", "ArrowDown", "ArrowDown", "Enter")
    expect_selected(page, "w1")
    press(page, "/", *["ArrowDown"] * 4, "Enter")
    expect(page.locator("#search")).to_have_value("op=add")
    press(page, "?")
    expect(page.get_by_role("dialog")).to_be_visible()
    press(page, "Escape", "Escape", "Escape", "Escape")
    expect(page.locator("#search")).to_have_value("")
    expect(page.locator(".chosen")).to_have_count(0)


@pytest.mark.parametrize("width", [360, 760, 920])
def test_a_narrow_window_holds_every_panel(report, width):
    page = report(*FOR_A_TARGET)
    page.set_viewport_size({"width": width, "height": 700})
    expect(page.locator(".pane:visible")).to_have_count(1 if width <= 900 else 2)
    search(page, "expm1")
    page.locator("#matches .row").first.click()
    expect(chosen(page, "plain")).to_be_in_viewport()
    for panel in page.locator("header, .pane:visible, aside, .bar button:visible").all():
        expect(panel).to_be_in_viewport(ratio=0.99)


def test_it_follows_a_dark_scheme(report):
    page = report(*CLASSIFIER)
    expect(box(page, "v0 = dot")).to_have_css("fill", "rgb(28, 35, 48)")
    page.emulate_media(color_scheme="dark")
    expect(box(page, "v0 = dot")).to_have_css("fill", "rgb(223, 228, 236)")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 31)")


def test_names_stay_text(report):
    names = ["</script><script>alert(1)</script>", "<img src=x onerror=alert(1)>", "<!--<script>", "__proto__"]
    names += ["a&b=c#d%20+", "\"]'`${alert(1)}\\", "重み", "long" * 200]
    quoted = [json.dumps(name, ensure_ascii=False) for name in names]
    statements = " ".join(f"{name} = exp({operand})" for operand, name in zip(["x", *quoted], quoted, strict=False))
    page = report(f"fn main(x: f32[2]) {{ {statements} return {', '.join(quoted)} }}")
    press(page, "ArrowDown")
    for name in names:
        press(page, "ArrowDown")
        page.reload()
        expect_selected(page, name)
        expect(page.locator("#inspector .facts .link")).to_have_text(f"exp {name}")
        assert page.locator("#inspector").evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    search(page, "<img")
    expect(page.locator("#matches .row").first).to_contain_text(names[1])
    expect(page.locator("img, script")).to_have_count(2)


def test_an_empty_program_takes_every_key(report):
    page = report("fn main() { return }")
    press(page, "ArrowDown", "ArrowRight", "f", "w", "+", "-", "0", "g", "n", "p", "Enter", "Escape", "/", "Enter")
    expect(page.locator("#lowered h2")).to_contain_text("0 nodes")
