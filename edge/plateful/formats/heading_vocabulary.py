# ruff: noqa: RUF001
"""The words of spreadsheet headings and cells, in the main European languages. Model-written."""

import functools
import re
import unicodedata


def split_words(text: str) -> list[str]:
    """Return the words and numbers of `text` in lower case, without accents."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", text)
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    text = re.sub("[\u0300-\u036f\xad]", "", decomposed)
    text = re.sub(r"(preis(?!e)|prijs|pris\b|hinta)", r" \1 ", text)  # Splits compound nouns.
    return re.findall(r"[^\W\d_]+|\d+", text)


@functools.lru_cache(256)
def _compute_key(text: str) -> str:
    return "".join(split_words(text))


class Terms:
    """An ordered set of phrases that ignores case, accents, spaces and punctuation.

    The phrases are separated by white space. `_` joins words, and a final `*` matches any suffix.
    """

    def __init__(self, terms: str) -> None:
        self._ranks: dict[str, int] = {}
        for term in terms.split():
            self._ranks.setdefault(_compute_key(term), len(self._ranks))
        self._prefixes = tuple(_compute_key(term) for term in terms.split() if term.endswith("*"))

    def get_rank(self, text: str) -> int | None:
        """Return the index of the phrase that `text` is, or None."""
        return self._ranks.get(_compute_key(text))

    def __contains__(self, text: str) -> bool:
        key = _compute_key(text)
        return key in self._ranks or key.startswith(self._prefixes)

    def intersects(self, words: list[str]) -> bool:
        """Return whether any of `words` is in the set."""
        return any(word in self for word in words)


TERMS_BY_FIELD = {
    "label": Terms("""
        label class dish name item_name product_name dish_name article_name class_name food_name
        menu_item menu_item_name product_title item_title title post_title artikelname produktname
        artikelbezeichnung produktbezeichnung bezeichnung gericht speise nom nom_de_l'article
        nom_du_produit nom_article nom_produit désignation libellé plat nombre nombre_del_artículo
        nombre_del_producto nombre_producto plato nome nome_articolo nome_dell'articolo
        nome_prodotto nome_del_prodotto piatto nome_do_produto nome_do_artigo nome_do_item prato
        naam artikelnaam productnaam gerecht nazwa nazwa_produktu nazwa_towaru danie potrawa název
        název_produktu název_položky názov jídlo namn artikelnamn produktnamn maträtt rätt navn
        varenavn produktnavn nimi tuotenimi tuotteen_nimi név megnevezés terméknév denumire nume
        naziv ürün_adı название наименование назва όνομα ονομασία 名称 品名 商品名 菜名
        product item food meal article artikel produkt produit producto artículo prodotto articolo
        produto artigo tuote vare termék produs ürün товар блюдо προϊόν titel titre título titolo
        products items dishes gerichte speisen plats platos piatti
    """),
    "sku": Terms("""
        sku variant_sku item_sku product_sku custom_sku sku_code ugs plu plu_code item_number
        item_no item_code product_code product_number article_number article_no artikelnummer
        artikel_nr art_nr référence réf code_article referencia código_de_artículo codice_articolo
        referência artikelcode varenummer tuotenumero cikkszám kod_produktu артикул
    """),
    "barcodes": Terms("""
        barcodes barcode variant_barcode variant_barcodes gtin ean ean_13 ean_8 gtin_13 ean_code upc
        upc_code upc_ean ean_upc gtin_ean ean_gtin gtin_upc_ean_or_isbn strichcode code_barres
        code_barre code_à_barres code_ean código_de_barras codice_a_barre streepjescode kod_kreskowy
        čárový_kód streckkod stregkode strekkode viivakoodi vonalkód штрихкод
    """),
    "description": Terms("""
        description item_description product_description beschreibung artikelbeschreibung
        descripción descrizione descrição beschrijving omschrijving opis popis beskrivning
        beskrivelse kuvaus leírás descriere описание περιγραφή
    """),
    "currency": Terms("""
        currency currency_code price_currency währung devise moneda divisa valuta moeda waluta měna
        valuutta pénznem валюта
    """),
    "pinned_price": Terms("pinned_price"),
    "by_name": Terms("by_name"),
}
"""Whole headings. Of several columns for one field, the one that is listed first is used."""
VARIATION_HEADINGS = Terms("""
    variation_name variation variations variant variant_name variante varianten variantenname
    nom_de_la_variante nombre_de_la_variante nome_variante option_1_value option_2_value
    option_3_value variant_option_one_value variant_option_two_value variant_option_three_value
""")
SOLD_BY_WEIGHT_HEADINGS = Terms("sold_by_weight sell_by_weight by_weight weighed wiegeartikel")
UNIT_HEADINGS = Terms(
    "unit unit_of_measure price_unit einheit unité unidad unità eenheid jednostka"
)
TOTAL_LABELS = Terms("""
    total totals subtotal grand_total sum summe gesamt gesamtsumme zwischensumme totale totaal
    totalt summa suma razem celkem yhteensä összesen i_alt итого
""")

FILLER_WORDS = Terms("""
    a al and au d da de del der des di do du e el en et for i il im in l la le lo och of og or oder
    par per por pro the und w y z za item items product products produkt produit article artikel
    dish each unit unité unidad stück stuk piece portion serving porción ración porzione cup meta
    value total
""")
PRICE_WORDS = Terms("""
    price prices pricing preis preise prix precio precios prezzo prezzi preço preços prijs prijzen
    cena ceny cijena pris priser hinta ár egységár preț fiyat fiyatı цена ціна τιμή tarif tarifa
    pvp vk 价格 单价 価格 値段
""")
PRICE_QUALIFIERS = Terms("""
    regular regulär* régulier regolare reguliere regularna normal* standard default base basis list
    listen retail selling sell sales menu current new neu* nouveau variant einzel stück unitaire
    unitario unitário verkaufs vente venta vendita venda verkoop sprzedaży prodejní försäljnings
    salgs myynti eladási público pubblico listino gross brutto bruto ttc incl* inkl* inc with con
    com tax taxes vat mwst ust tva iva btw moms
""")
"""With these, a heading still names the one selling price."""
NET_WORDS = Terms("net netto neto ht ex excl* exkl* sin senza zzgl without before")
SALE_WORDS = Terms("sale")
"""A sale price is the selling price, unless there is a regular price too."""
_PURCHASE_TERMS = """
    cost costs kosten coût coste costo custo kost koszt purchase buy* supply supplier vendor
    wholesale einkaufs einstands ek achat revient compra acquisto inkoop zakupu nákupní inköps
    indkøbs innkjøps osto margin
"""
PURCHASE_WORDS = Terms(_PURCHASE_TERMS)
"""With these, a price is what the site pays, which is confidential."""
OTHER_PRICE_WORDS = Terms(f"""{_PURCHASE_TERMS}
    compare msrp rrp uvp old previous alter ancien staff employee* member* student* studierende*
    mitarbeiter* personal* personnel bedienstete* date datum group gruppe category kategorie id
    type measure
""")
"""With these, a heading names something other than the customer's price."""
AMOUNT_WORDS = Terms("""
    cost costs kosten coût coste costo custo koszt amount betrag montant importe importo bedrag
    valor charge brutto netto ttc ht msrp rrp uvp
""")
"""A heading with one of these may be meant as the price."""
MINOR_UNITS = Terms("""
    cent cents ct cts pence pennies centimes céntimos centesimi centavos centen eurocent*
    rappen öre øre grosze groszach
""")
QUANTITY_UNITS = Terms("""
    kg kilo* g gram* dag hg lb lbs pound oz ounce ml cl dl liter litre litro dozen кг
""")
SCALE_UNITS = Terms("k thousand* tausend tsd mil mille 000 1000 100 minor")

KCAL_WORDS = Terms("""
    kcal kcals cal cals calor* kalor* kilocal* kilokal* ккал калори* θερμίδες 热量 カロリー
""")
KILOJOULE_WORDS = Terms("kj kilojoule* кдж")
OTHER_ENERGY_UNITS = Terms("j joule joules mj wh kwh")
ENERGY_WORDS = Terms("energ* brennwert* ενέργεια энерг*")
ENERGY_QUALIFIERS = Terms("""
    valeur valor valore wartość hodnota content gehalt nutrition* nährwert* ценность
""")

ALLERGEN_WORDS = Terms("allerg* alerg* аллерг* алерг* αλλεργ* 过敏原 アレルゲン")
CONTAINS_WORDS = Terms(
    "contains contain containing enthält contient contenant contiene bevat zawiera"
)
ALLERGEN_QUALIFIERS = Terms("""
    info* list liste code codes declaration advice present known major eu zusatzstoffe additives
    intoleran* kennzeichnung hinweise cereal* getreide granen zboża tree dioxide base dérivés
    derivados derivati thereof erzeugnisse seed seeds graines granos semi fruits frutos frutta à
""")
TRACE_WORDS = Terms("may trace traces spuren kann peut trazas puede tracce può sporen śladowe spår")
FREE_FROM_HEADINGS = Terms("""
    free free_from free_of without does_not_contain frei_von ohne sans sin senza sem vrij_van bez
""")
_NEGATION_WORDS = Terms("""
    free frei sans sin senza sem vrij bez fri without ohne no non modifier* option* extra tax
""")
_NEGATION_SUFFIXES = ("free", "frei", "vrij", "fri", "fritt", "mentes", "ton")
ALLERGEN_NAMES = Terms("""
    gluten* glutine lepek gluteeni wheat weizen blé trigo grano frumento tarwe pszenica vete rye
    roggen seigle barley gerste orge oat oats hafer avoine spelt dinkel kamut
    crustac* crostacei krebstier* schaaldieren skorupiaki korýši kräftdjur krebsdyr skalldyr
    äyriäiset shellfish egg eggs ei eier* œuf œufs oeuf oeufs huevo huevos uova uovo ovo ovos jaja
    jajka vejce ägg æg kananmuna muna tojás fish fisch* poisson* pescado* pesce peixe* vis ryby fisk
    kala hal peanut* erdnuss* erdnüsse erdnuesse arachid* cacahu* amendoi* pinda* orzeszki arašídy
    jordnöt* jordnød* maapähkinä* soy soya* soybean* soja* soia soija szója milk dairy lactos*
    laktos* laktoza lattosio milch* lait leche lácteos latte leite melk mleko mléko mjölk mælk maito
    tej nut nuts treenut* nüsse nuesse nuss schalenfr* coque noix cáscara secos guscio casca rija
    noten orzechy ořechy nötter nødder nøtter pähkinä* almond* mandel* amande* hazelnut* haselnuss
    haselnüsse noisette* walnut* walnuss walnüsse cashew* pecan* pistach* pistazie* macadamia*
    celery celeriac sellerie céleri apio sedano aipo selderij selder seler celer selleri zeller
    mustard senf moutarde mostaza senape mostarda mosterd gorczyca hořčice senap sennep sinappi
    mustár sesam* sezam* seesam* szezám* sulph* sulfi* sulfur* sulfuroso solfiti solforosa anhydride
    anhídrido anidride schwefel* zwavel* siarczyny siřičitany svaveldioxid lupin* altramu* tremoço*
    łubin mollus* molusc* weichtier* weekdieren mięczaki měkkýši blötdjur bløddyr bløtdyr nilviäiset
""")
"""The 14 allergens of Regulation (EU) 1169/2011, Annex II, with their usual members."""

YES_TEXTS = Terms("""
    yes y true 1 x ja j s wahr oui vrai sí sì sim verdadero vero verdadeiro waar tak prawda ano
    kyllä igen sant да
""")
NO_TEXTS = Terms("""
    no n false 0 nein falsch non faux falso não nee onwaar nie fałsz ne nej nei nem falskt нет
""")
NO_ALLERGENS_TEXTS = Terms("""
    none nil no_allergen no_allergens no_known_allergens none_known allergen_free keine kein
    keine_allergene ohne ohne_allergene allergenfrei aucun aucune aucun_allergène sans_allergène
    sans_allergènes néant ninguno ninguna sin_alérgenos nessuno nessun_allergene nenhum
    sem_alergénios geen geen_allergenen brak žádné bez_alergenů inga ingen nincs
""")
UNKNOWN_TEXTS = Terms("""
    n/a unknown not_stated tbc tbd null nan k.A. keine_angabe unbekannt inconnu n/d desconocido
    onbekend brak_danych
""")
VARIABLE_PRICE_TEXTS = Terms("variable variabel variabile variável")


def is_negated(words: list[str]) -> bool:
    """Return whether an allergen among `words` is absent or optional, as in "gluten free"."""
    return any(word in _NEGATION_WORDS or word.endswith(_NEGATION_SUFFIXES) for word in words)
