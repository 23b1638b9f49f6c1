import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.support.decoding import decode

SAMPLES = {
    "café": ["latin-1", "utf-8", "utf-8-sig", "utf-16", "utf-32"],
    "Größe, São João e informação: 5 °C\r\n": ["latin-1", "utf-16-le"],
    "it’s “quoted” – 5 €": ["cp1252"],
    "中文": ["gbk", "utf-16"],
    "第1行：数据库连接失败，请重试。 error\n": ["gbk", "gb18030", "utf-8"],
    "設定ファイルを読み込めません。": ["shift_jis", "euc_jp"],
    "# テスト\n": ["shift_jis"],
    "설정 파일을 읽을 수 없습니다": ["euc_kr"],
    "無法讀取設定檔，請檢查權限。": ["big5"],
    "Не удалось прочитать файл настроек, проверьте права доступа и повторите попытку.": ["cp1251"],
    "Nie udało się odczytać pliku ustawień, proszę sprawdzić uprawnienia.": ["cp1250"],
    "Ayarlar dosyası okunamadı, lütfen izinleri değiştirin ve yeniden deneyin.": ["cp1254"],
    "ok\n" * 100 + "Не удалось прочитать файл настроек\n": ["cp1251"],
    "\x1b[31mred\x1b[0m " * 20: ["utf-8"],
}


@pytest.mark.parametrize(("text", "encoding"), [(text, name) for text, names in SAMPLES.items() for name in names])
def test_text_is_read_as_it_was_saved(text, encoding):
    found = decode(text.encode(encoding))
    assert (found.text, bool(found.encoding), found.is_binary) == (text, not encoding.startswith("utf-8"), False)


def test_a_named_encoding_wins():
    assert decode("naïve 语言".encode() + b"\xff", "utf-8") == ("naïve 语言\ufffd", "", False)


@pytest.mark.parametrize(
    "data", [b"\x89PNG\r\n\x1a\n\0", b"\x7fELF\x02\x01\0", bytes(range(256)), b"\0" * 50, b"a\0\0\0b\1\0\0"]
)
def test_binary_is_recognised(data):
    assert decode(data).is_binary


@given(st.binary(), st.sampled_from([None, "gbk", "utf-16"]))
def test_any_bytes_decode_to_valid_unicode(data, declared):
    text = decode(data, declared).text
    assert text.encode(errors="replace").decode() == text


def test_a_stray_byte_does_not_spoil_utf8():
    text = "Größe, Maß und Gewicht für Äpfel"
    assert decode(text.encode() + b" \xff") == (f"{text} \ufffd", "", False)
